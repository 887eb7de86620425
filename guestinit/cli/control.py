"""The commands by which an operator overrules the agent."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import click

from guestinit import brands, status
from guestinit.agent import requests
from guestinit.cli import common, driving, looking, output, report
from guestinit.cli.common import address_argument, load, volume_argument, volumes_argument
from guestinit.config import EVERY_VOLUME, Config
from guestinit.errors import ConfigError, GuestinitError
from guestinit.inputs import overrides
from guestinit.plan.data import ANYTHING, Remount
from guestinit.status.events import Events
from guestinit.status.sentences import say

_REMOUNT_TIMEOUT = 600  # hooks may be slow; every step has a deadline of its own


@click.command()
@volumes_argument
def pause(volumes: Sequence[str]) -> None:
    """Stop mounting, moving and unmounting volumes.

    With no name, pauses all of them. Watching goes on. A pause lasts until `resume`, across
    reboots too.

    \b
    Example:
      guestinit pause data
    """
    config = load("pause volumes")
    volumes = _known(config, volumes)
    with overrides.editing(config) as asked:
        asked.paused.update(volumes or [EVERY_VOLUME])
    _announce(config, asked, "paused", volumes)
    output.say(f"Paused {_list(volumes)}. Undo with: {' '.join(['guestinit resume', *volumes])}")


@click.command()
@volumes_argument
def resume(volumes: Sequence[str]) -> None:
    """Let paused volumes be changed again.

    With no name, resumes all of them.

    \b
    Example:
      guestinit resume
    """
    config = load("resume volumes")
    volumes = _known(config, volumes, config.paused - {EVERY_VOLUME})
    every = common.places(config, status.current(config))
    with overrides.editing(config) as asked:
        asked.resume(volumes, [*every])
    changed = _announce(config, asked, "resumed", volumes)
    output.say(f"Resumed {_list(volumes)}." if changed else "Nothing to resume.")


@click.command()
@volume_argument
@address_argument
def pin(volume: str, address: str) -> None:
    """Give a volume's address, overriding every source.

    The address must still prove that it serves the same volume before a mount moves to it. If it
    does not, this says why and exits 3. Either way the pin lasts until `unpin`, across reboots too.

    \b
    Example:
      guestinit pin data 192.0.2.11
    """
    config = load("pin a volume")
    (volume,) = _known(config, [volume])
    with overrides.editing(config) as asked:
        asked.pins[volume] = address
    _announce(config, asked, "pinned", [volume], f"to {address}, by command")
    output.say(f"Pinned {volume} to {address}. Undo with: guestinit unpin {volume}")
    with suppress(ConfigError):  # an entry that is invalid can be pinned, though not checked
        looking.rehearse(load(), volume, address)


@click.command()
@volume_argument
def unpin(volume: str) -> None:
    """Let a volume's address come from its sources again.

    \b
    Example:
      guestinit unpin data
    """
    config = load("unpin a volume")
    (volume,) = _known(config, [volume], config.pins)
    with overrides.editing(config) as asked:
        asked.pins.pop(volume, None)
    changed = _announce(config, asked, "unpinned", [volume])
    output.say(f"Unpinned {volume}." if changed else f"{volume} was not pinned.")


@click.command()
@volume_argument
@click.option("--force", is_flag=True, help="Detach it even if it is busy or its server is dead.")
@click.option(
    "--yes", "-y", is_flag=True, help="Do not ask; accept another volume or an older copy."
)
def remount(volume: str, force: bool, yes: bool) -> None:
    """Unmount a volume and mount it again.

    If it finds another volume or an older copy, it says so and asks. With no terminal it leaves
    the mount alone and exits 3. --yes accepts what it finds.

    Without --force, a mount that is in use is left alone. With it, unwritten data may be lost, so
    it lists the processes that hold the mount and asks first.

    \b
    Examples:
      guestinit remount data
      guestinit remount data --force
    """
    config = load("remount a volume")
    (volume,) = common.names_of(config, [volume], may_fetch=True)
    can_ask = bool(sys.stdin and sys.stdin.isatty())
    accepts = ANYTHING if yes else ""
    if not yes and (can_ask or force):
        accepts = _consent(config, volume, can_ask)
    if force:
        holders = ", ".join(_holders(config, volume))
        held = f"is held by {holders}" if holders else "has no holder that can be seen"
        output.note(f"{volume} {held}. Forcing it loses whatever is not yet written to the server.")
        if not yes:
            _confirm("Force it?", f"{volume} was left alone; --yes forces it without asking")
    request = {"command": "remount", "volume": volume, "force": force, "accepts": accepts}
    result = driving.carry_out(config, f"remounting {volume}", _REMOUNT_TIMEOUT, **request)
    report.show(result)
    output.exit_if_unwell(
        not any(v["name"] == volume and v["state"] == "mounted" for v in result["volumes"])
    )


def _consent(config: Config, volume: str, can_ask: bool) -> str:
    """What the person accepts in the volume's place. Whoever acts looks again, and holds to it."""
    with driving.onlooker(config, f"looking for {volume}") as agent:
        agent.ask_for_remount(volume, Remount())
        driving.inform(agent, agent.refresh())
        found = requests.decision_on(agent, volume).unconfirmed
    if not found:
        return ""
    if not can_ask:
        raise requests.refusal(volume, found)
    advice = "If that address is a mistake, correct its source instead."
    output.note(f"{say(found.description)}. {advice}")
    _confirm(f"Mount it as {volume}?", f"{volume} was left alone")
    return found.key


def _holders(config: Config, name: str) -> list[str]:
    guest, path = brands.load(config), common.places(config, status.current(config)).get(name)
    mounts = [mount for mount in guest.observe().nfs if mount.mountpoint == path]
    return [str(holder) for mount in mounts for holder in guest.holders(mount)]


def _confirm(question: str, refusal: str) -> None:
    try:
        is_sure = sys.stdin is not None and click.confirm(question, err=True)
    except click.Abort:
        output.note("")
        is_sure = False
    if not is_sure:
        raise GuestinitError(refusal)


def _known(config: Config, words: Sequence[str], also: Iterable[str] = ()) -> list[str]:
    names = common.names_of(config, words)
    known = sorted({*common.places(config, status.current(config)), *also})
    for name in names:
        if name not in known:
            raise ConfigError(common.no_such_volume(name, known))
    return names


def _announce(
    old: Config, new: overrides.Overrides, kind: str, names: Sequence[str], why: str = "by command"
) -> bool:
    """Tells the history and the daemon, and says whether there was a change."""
    changed = new.pins != old.pins or new.paused != old.paused
    if changed:
        history = Events(old.state_dir, brands.machine(old).identity, logged=False)
        for name in names or [_list(names)]:
            history.add(kind, name, why)
    driving.reload(old)
    if changed and kind != "paused" and not status.current(old)["daemon"]:
        output.note("The daemon is not running: `guestinit refresh` applies this now.")
    return changed


def _list(names: Sequence[str]) -> str:
    return ", ".join(names) or "all volumes"
