"""The commands by which an operator overrules the agent."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from guestinit import brands, front, status
from guestinit.agent import requests
from guestinit.cli import checking, output, progress, report
from guestinit.cli.common import (
    Load,
    checked,
    known_volumes,
    names_of,
    no_such_volume,
    require_root,
    volume_argument,
    volumes_argument,
)
from guestinit.config import EVERY_VOLUME, Config
from guestinit.errors import ConfigError, GuestinitError
from guestinit.inputs import overrides, values
from guestinit.plan.data import ANYTHING, Remount
from guestinit.status.events import Events
from guestinit.status.sentences import say


@click.command()
@volumes_argument
@click.pass_obj
def pause(load: Load, volumes: Sequence[str]) -> None:
    """Stop mounting, moving and unmounting volumes.

    With no name, pauses all of them. Watching goes on. A pause lasts until `resume`, across
    reboots too.

    \b
    Example:
      guestinit pause data
    """
    config = load()
    require_root("pause volumes")
    volumes = names_of(config, volumes)
    _require_known(volumes, known_volumes(config))
    changed = overrides.pause(config, volumes)
    _announce(config, changed, "paused", volumes)
    output.say(f"Paused {_list(volumes)}. Undo with: {' '.join(['guestinit resume', *volumes])}")


@click.command()
@volumes_argument
@click.pass_obj
def resume(load: Load, volumes: Sequence[str]) -> None:
    """Let paused volumes be changed again.

    With no name, resumes all of them.

    \b
    Example:
      guestinit resume
    """
    config = load()
    require_root("resume volumes")
    volumes = names_of(config, volumes)
    known = known_volumes(config)
    _require_known(volumes, [*known, *config.paused - {EVERY_VOLUME}])
    changed = overrides.resume(config, volumes, known)
    _announce(config, changed, "resumed", volumes)
    output.say(f"Resumed {_list(volumes)}." if changed else "Nothing to resume.")


@click.command()
@volume_argument
@click.argument("address", callback=checked(values.address))
@click.pass_obj
def pin(load: Load, volume: str, address: str) -> None:
    """Give a volume's address, overriding every source.

    The address must still prove that it serves the same volume before a mount moves to it. If it
    does not, this says why and exits 3. Either way the pin lasts until `unpin`, across reboots too.

    \b
    Example:
      guestinit pin data 192.0.2.11
    """
    config = load()
    require_root("pin a volume")
    (volume,) = names_of(config, [volume])
    _require_known([volume], known_volumes(config))
    changed = overrides.pin(config, volume, address)
    _announce(config, changed, "pinned", [volume], f"to {address}, by command")
    output.say(f"Pinned {volume} to {address}. Undo with: guestinit unpin {volume}")
    with suppress(ConfigError):  # an entry that is invalid can be pinned, though not checked
        checking.show(result := checking.rehearse(load(), volume, address))
        output.exit_if_unwell(not result["ok"])


@click.command()
@volume_argument
@click.pass_obj
def unpin(load: Load, volume: str) -> None:
    """Let a volume's address come from its sources again.

    \b
    Example:
      guestinit unpin data
    """
    config = load()
    require_root("unpin a volume")
    (volume,) = names_of(config, [volume])
    _require_known([volume], [*known_volumes(config), *config.pins])
    changed = overrides.unpin(config, volume)
    _announce(config, changed, "unpinned", [volume])
    output.say(f"Unpinned {volume}." if changed else f"{volume} was not pinned.")


@click.command()
@volume_argument
@click.option("--force", is_flag=True, help="Detach it even if it is busy or its server is dead.")
@click.option(
    "--yes", "-y", is_flag=True, help="Do not ask; accept another volume or an older copy."
)
@click.pass_obj
def remount(load: Load, volume: str, force: bool, yes: bool) -> None:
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
    config = load()
    require_root("remount a volume")
    (volume,) = names_of(config, [volume], may_fetch=True)
    accepts = ANYTHING if yes else ""
    can_ask = sys.stdin and sys.stdin.isatty()
    # This look only informs the questions. Whoever acts looks again, and holds to the answer.
    if not yes and (can_ask or force):
        with progress.shown(f"looking for {volume}"):
            found = front.replacement(config, volume)
        if found and not can_ask:
            raise requests.refusal(volume, found)
        if found:
            advice = "If that address is a mistake, correct its source instead."
            output.note(f"{say(found.description)}. {advice}")
            _confirm(f"Mount it as {volume}?", f"{volume} was left alone")
            accepts = found.key
    if force:
        holders = ", ".join(front.holders(config, volume))
        held = f"is held by {holders}" if holders else "has no holder that can be seen"
        output.note(f"{volume} {held}. Forcing it loses whatever is not yet written to the server.")
        if not yes:
            _confirm("Force it?", f"{volume} was left alone; --yes forces it without asking")
    with progress.shown(f"remounting {volume}"):
        result = front.remount(config, volume, Remount(force, accepts))
    report.show(result)
    output.exit_if_unwell(
        not any(v["name"] == volume and v["state"] == "mounted" for v in result["volumes"])
    )


def _confirm(question: str, refusal: str) -> None:
    try:
        is_sure = sys.stdin is not None and click.confirm(question, err=True)
    except click.Abort:
        output.note("")
        is_sure = False
    if not is_sure:
        raise GuestinitError(refusal)


def _require_known(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(no_such_volume(name, known))


def _announce(
    config: Config, changed: bool, kind: str, names: Sequence[str], why: str = "by command"
) -> None:
    if changed:
        history = Events(config.state_dir, brands.machine(config).identity, logged=False)
        for name in names or [_list(names)]:
            history.add(kind, name, why)
    front.reload(config)
    if changed and kind != "paused" and not status.current(config)["daemon"]:
        output.note("The daemon is not running: `guestinit refresh` applies this now.")


def _list(names: Sequence[str]) -> str:
    return ", ".join(names) or "all volumes"
