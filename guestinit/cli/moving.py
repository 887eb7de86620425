"""The command that frees mounts which are hung already."""

from pathlib import Path

import click

from guestinit.agent.rescue import Outcome, refusal
from guestinit.cli import driving, output
from guestinit.cli.common import json_option, load, timeout_option, typed
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs import fstab, text, values
from guestinit.inputs.text import InputError
from guestinit.model import is_address, listed
from guestinit.plan.causes import why
from guestinit.sources.dns.resolver import Resolver
from guestinit.status.sentences import say

FSTAB = Path("/etc/fstab")
_WORDS = {"moved": "moved to", "there": "already at", "left": "left at"}


@click.command()
@click.argument("old", type=typed(values.address))
@click.argument("new", type=typed(values.host))
@click.option(
    "--same-disk",
    is_flag=True,
    help="Vouch that NEW has the very disk that OLD had, where the kernel cannot show that.",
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
        outcome = _with_todo(outcome, new)
    output.present(outcome, _show, as_json)
    output.exit_if_unwell(not outcome["ok"])


def addresses_of(config: Config, host: str) -> tuple[str, ...]:
    """Raises GuestinitError if it cannot be looked up."""
    if is_address(host):
        return (host,)
    resolver = Resolver(config.dns)
    resolver.reload()
    return resolver.resolve(host, "", (), is_urgent=False).addresses


def _move(config: Config, old: str, new: str, same_disk: bool, timeout: float) -> Outcome:
    try:
        found = addresses_of(config, new)
    except GuestinitError as error:
        return refusal(old, (), why("lookup failed", host=new, failure=error))
    if addresses := [address for address in found if address != old]:
        return driving.rescue(config, old, addresses, same_disk, timeout)
    return refusal(old, (), why("still there" if found else "nowhere", host=new, address=old))


def _with_todo(outcome: Outcome, new: str) -> Outcome:
    old, todo = outcome["old"], []
    try:
        numbers = [*fstab.lines_with(old, text.read(FSTAB) if FSTAB.exists() else "")]
    except (OSError, InputError) as error:
        numbers, todo = [], [why("fstab unread", file=FSTAB, failure=error, address=old)]
    todo += (
        why("edit fstab", line=number, file=FSTAB, address=old, host=new) for number in numbers
    )
    mounts = {mount["mountpoint"]: mount for mount in outcome["mounts"] if mount["mountpoint"]}
    for origin in sorted({mount["origin"] for mount in mounts.values() if mount["origin"]}):
        todo.append(why("correct source", origin=origin))
    if paths := [path for path, mount in mounts.items() if mount["redirected_from"]]:
        todo.append(why("mind the redirect", paths=listed(paths)))
    if paths := [path for path, mount in mounts.items() if mount["stranded_locks"]]:
        todo.append(why("mind the locks", paths=listed(paths)))
    for lost in sorted({mount["lost_locks"] for mount in mounts.values() if mount["lost_locks"]}):
        todo.append(why("restart holder", lost=lost))
    return {**outcome, "fstab": numbers, "todo": [*map(say, todo)]}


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
