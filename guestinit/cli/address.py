"""The commands for floating addresses."""

from typing import Optional

import click

from guestinit import brands, status
from guestinit.addresses import listing
from guestinit.addresses.backend import IN_USE
from guestinit.addresses.plan import KEPT
from guestinit.addresses.reconciler import NOT_ON_LX
from guestinit.cli import driving, output, report
from guestinit.cli.common import json_option, load, require_root
from guestinit.config import Config, Entry
from guestinit.errors import ConfigError, GuestinitError
from guestinit.inputs import overrides, values
from guestinit.inputs.text import InputError, about
from guestinit.model import AddressStatus


@click.group("address")
def command() -> None:
    """List, attach and detach floating addresses.

    They are off until `enabled = true` is set under [addresses] in the configuration.

    \b
    Example:
      guestinit address attach 198.51.100.7/24
    """


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show the floating addresses and their states.

    Makes no request and needs no root.

    \b
    Example:
      guestinit address list --json
    """
    config = load()
    addresses = status.current(config)["addresses"]
    if not config.addresses_enabled:
        output.note(_off(config))
    _finish(addresses, as_json, "No floating addresses.")


@command.command()
@click.argument("address")
@click.option("--interface", metavar="NAME", help="Default: the one on its subnet, or the primary.")
@click.option("--mac", metavar="MAC", help="Choose the interface by its MAC address.")
@click.option("--gateway", metavar="ADDRESS", help="Send what comes from it through this router.")
@click.option("--kind", metavar="KIND", help="floating (the default) or ephemeral.")
@json_option
def attach(as_json: bool, **given: Optional[str]) -> None:
    """Attach an address, and keep it across reboots.

    One that another host still has, or whose link is down, stays listed and is tried again
    until `address detach`.

    \b
    Examples:
      guestinit address attach 198.51.100.7/24
      guestinit address attach 2001:db8::7/64 --interface eth1 --gateway fe80::1
    """
    config = load()
    with about("", ConfigError):
        entry = listing.parse(given)
    ip = str(entry.address.ip)
    fields = {name: str(value) for name, value in entry._asdict().items() if value}
    known = _require_changeable(config, ip, "change it there")
    _refuse_past_limits(config, known, ip, Entry("", fields))
    is_new = ip not in map(_names, config.addresses)
    with overrides.editing(config) as asked:
        asked.relist(ip, fields)
    statuses = _apply(ip, f"attaching {ip}")
    if not statuses:
        raise GuestinitError(f"{ip} is listed, but was not attached; see `guestinit status`")
    state, reason = statuses[0]["state"], statuses[0]["reason"] or ""
    if is_new and state == "blocked" and not reason.endswith(IN_USE):
        # Left listed, a slip such as the guest's own address could take effect at the next boot.
        with overrides.editing(config) as asked:
            asked.relist(ip)
        driving.reload(config)
        raise GuestinitError(f"{ip} was not attached: {reason}")
    if state != "attached":
        output.note(f"It stays listed and is tried again. Undo with: guestinit address detach {ip}")
    _finish(statuses, as_json)


@command.command()
@click.argument("address")
@json_option
def detach(address: str, as_json: bool) -> None:
    """Detach an address that `address attach` attached.

    One that a mount is using stays `detaching` until that mount has another way to its server.

    \b
    Example:
      guestinit address detach 198.51.100.7
    """
    config = load()
    with about("address ", ConfigError):
        ip = values.address(address.partition("/")[0])
    _require_changeable(config, ip, "remove it there, then run `guestinit refresh`")
    changed = ip in map(_names, config.addresses)
    with overrides.editing(config) as asked:
        asked.relist(ip)
    statuses = _apply(ip, f"detaching {ip}")
    if statuses and statuses[0]["state"] != "detaching":
        in_metadata = "it is listed in the metadata key guestinit:addresses; remove it there"
        why = f"it is {KEPT}" if statuses[0]["reason"] == KEPT else in_metadata
        raise GuestinitError(f"{ip} was not detached: {why}")
    _finish(statuses, as_json, f"Detached {ip}." if changed else f"{ip} is not a floating address.")


def _require_changeable(config: Config, ip: str, advice: str) -> list[AddressStatus]:
    """Returns how the addresses stand."""
    if brands.load(config).address_backend == "none":
        raise GuestinitError(NOT_ON_LX)
    if not config.addresses_enabled:
        raise ConfigError(_off(config))
    require_root("change addresses")
    # Commands do not overrule, or edit, what a person wrote in a file.
    by_command = str(overrides.location(config.path))
    for entry in config.addresses:
        if _names(entry) == ip and not entry.subject.startswith(by_command):
            raise GuestinitError(f"{ip} is listed in {entry.subject}; {advice}")
    now = status.current(config)
    if name := next((v["name"] for v in now["volumes"] if v["state"] == "moving"), None):
        raise GuestinitError(f"volume {name} is moving, so nothing was changed; retry in 5 seconds")
    return now["addresses"]


def _off(config: Config) -> str:
    return f"floating addresses are off; set `enabled = true` under [addresses] in {config.path}"


def _refuse_past_limits(config: Config, known: list[AddressStatus], ip: str, new: Entry) -> None:
    """One address too many would have the agent refuse the whole list."""
    entries = {
        values.without_prefix(a["address"]): Entry("", {"address": a["address"], "kind": a["kind"]})
        for a in known
        if a["state"] not in ("detaching", "invalid")
    }
    entries.update({_names(entry): entry for entry in config.addresses})
    try:
        listing.read("", list({**entries, ip: new}.values()))
    except InputError as error:
        raise GuestinitError(f"{ip} was not attached: {str(error).partition(': ')[2]}") from None


def _apply(ip: str, doing: str) -> list[AddressStatus]:
    addresses = driving.carry_out(load(), doing, command="refresh")["addresses"]
    return [each for each in addresses if values.without_prefix(each["address"]) == ip]


def _finish(addresses: list[AddressStatus], as_json: bool, if_none: str = "") -> None:
    if as_json:
        output.emit_json({"format": 1, "addresses": addresses})
    elif addresses:
        report.show_addresses(addresses)
        output.say(*(f"{a['address']}: {a['reason']}" for a in addresses if a["reason"]))
    else:
        output.say(if_none)
    output.exit_if_unwell(any(a["state"] != "attached" or a["reason"] for a in addresses))


def _names(entry: Entry) -> str:
    return values.without_prefix(entry.fields.get("address"))
