"""The command that frees mounts which are hung already."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import click

from guestinit.agent.rescue import Outcome, refusal
from guestinit.cli import driving, output
from guestinit.cli.common import json_option, load, timeout_option, typed
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs import values
from guestinit.inputs.text import InputError
from guestinit.model import is_address, listed
from guestinit.sources.dns.resolver import Resolver

FSTAB = "/etc/fstab"
_WORDS = {"moved": "moved to", "there": "already at", "left": "left at"}


@click.command()
@click.argument("old", type=typed(values.address))
@click.argument("new", type=typed(values.host))
@click.option(
    "--same-disk",
    is_flag=True,
    help="Vouch that NEW has the very disk that OLD had, where open files cannot show that.",
)
@timeout_option(180)
@json_option
def move(old: str, new: str, same_disk: bool, timeout: float, as_json: bool) -> None:
    """Move every NFS mount at the address OLD to NEW, with its files open.

    NEW is an address or a name, and must prove that it has the same data. If it does not, this
    says why, changes nothing and exits 3. It needs no configuration and no daemon.

    \b
    Example:
      guestinit move 192.0.2.10 192.0.2.11
    """
    if old == new:
        raise click.UsageError("OLD and NEW are the same address")
    outcome = _move(load("move mounts"), old, new, same_disk, timeout)
    if any(mount["outcome"] != "left" for mount in outcome["mounts"]):
        outcome["fstab"] = [*lines_with(old, _fstab())]
        outcome["todo"] = [*_todo(outcome, new)]
    output.present(outcome, _show, as_json)
    output.exit_if_unwell(not outcome["ok"])


def addresses_of(config: Config, host: str) -> tuple[str, ...]:
    """Raises GuestinitError if it cannot be looked up."""
    if is_address(host):
        return (host,)
    resolver = Resolver(config.dns)
    resolver.reload()
    return resolver.resolve(host, "", (), is_urgent=False).addresses


def lines_with(address: str, fstab: str) -> Iterator[int]:
    """The numbers of the NFS lines that have it in their source or options."""
    for number, line in enumerate(fstab.split("\n"), 1):
        source, _, kind, options, *_ = *line.split(), "", "", "", ""
        hosts = [source.partition(":/")[0], *re.findall(r"addr=([^,]+)", options)]
        if kind in ("nfs", "nfs4") and not source.startswith("#"):
            yield from [number] * any(_is_spelling(host, address) for host in hosts)


def _is_spelling(host: str, address: str) -> bool:
    with suppress(InputError):
        return values.address(host) == address
    return False


def _fstab() -> str:
    """With the blank lines at its top, which count."""
    with suppress(OSError), open(FSTAB, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _move(config: Config, old: str, new: str, same_disk: bool, timeout: float) -> Outcome:
    step = "correct the name or its record, or give the address"
    try:
        found = addresses_of(config, new)
    except GuestinitError as error:
        return refusal(old, (), "no-address", f"cannot look up {new}: {error}", step)
    if not (addresses := [address for address in found if address != old]):
        reason = f"{new} still gives {old}" if found else f"{new} has no address"
        return refusal(old, (), "no-address", reason, step)
    request = {"command": "move", "old": old, "new": addresses, "same_disk": same_disk}
    return cast(Outcome, driving.carry_out(config, f"moving from {old}", timeout, **request))


def _todo(outcome: Outcome, new: str) -> Iterator[str]:
    old, mounts = outcome["old"], [m for m in outcome["mounts"] if m["mountpoint"]]
    for number in outcome["fstab"]:
        yield f"line {number} of {FSTAB} still has {old}; change it to {new}"
    for origin in sorted({mount["origin"] for mount in mounts if mount["origin"]}):
        yield f"see that the volumes' source ({origin}) gives the new address"
    if paths := [str(mount["mountpoint"]) for mount in mounts if mount["redirected_from"]]:
        yield (
            f"a redirect in the firewall now carries {listed(paths)}; after a reload of the "
            "firewall, run the daemon or this command again; mounting afresh ends the need for it"
        )
    if paths := [str(mount["mountpoint"]) for mount in mounts if mount["stranded_locks"]]:
        yield (
            f"version 3 locks on {listed(paths)} hold, but their holders cannot release them; "
            "the daemon frees them once the holders have let go"
        )
    for lost in sorted({mount["lost_locks"] for mount in mounts if mount["lost_locks"]}):
        yield f"{lost}; restart the holder, and check the file"


def _show(outcome: Outcome) -> None:
    output.table(
        (
            mount["mountpoint"] or "(detached)",
            f"{_WORDS[mount['outcome']]} {mount['address']}",
            mount["reason"] or "",
        )
        for mount in outcome["mounts"]
    )
    if not outcome["ok"]:
        output.say(f"Not moved ({outcome['cause']}): {outcome['reason']}")
        output.say(f"Next: {outcome['next']}")
    if outcome["todo"]:
        output.say("", "Left to do:", *(f"  {step}" for step in outcome["todo"]))
