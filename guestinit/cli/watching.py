"""The commands that watch what an agent does, and start none."""

import time
from collections.abc import Iterator, Sequence
from typing import Optional

import click

from guestinit import brands, status
from guestinit.cli import common, output, progress
from guestinit.cli.common import json_option, load, timeout_option, volumes_argument
from guestinit.config import Config
from guestinit.runtime.logs import span
from guestinit.status.documents import Status, VolumeStatus
from guestinit.status.events import FORMAT, Events, describe
from guestinit.status.unwatched import silences

_SCREENFUL = 50
_POLL = 0.25


@click.command()
@json_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing events as they happen.")
@click.option(
    "--last",
    "-n",
    type=click.IntRange(0, 1 << 30),
    metavar="COUNT",
    help=f"Show this many. Default: {_SCREENFUL}, or with --json all that are kept.",
)
def events(as_json: bool, follow: bool, last: Optional[int]) -> None:
    """Show recent changes: what, why, and how long I/O stalled.

    Times are in UTC. With both --json and --follow, each event is one line of JSON.

    \b
    Example:
      guestinit events --follow
    """
    config = load()
    history = Events(config.state_dir, brands.machine(config).identity)
    last = _SCREENFUL if last is None and not as_json else last
    if as_json and not follow:
        output.emit_json({"format": FORMAT, "events": history.read(last)})
        return
    found = history.follow(last) if follow else history.read(last)
    if not found and last:
        output.note("Nothing has changed yet.")
    for event in found:
        if as_json:
            output.emit_json(event, one_line=True)
        else:
            output.say(f"{event['time']}  {describe(event)}")


@click.command()
@volumes_argument
@timeout_option(60)
def wait(volumes: Sequence[str], timeout: float) -> None:
    """Wait until volumes are mounted and answering.

    With no name, waits for all of them. Mounts nothing itself. If the time runs out, it says what
    is missing and exits 3.

    \b
    Example:
      guestinit wait data logs --timeout 120
    """
    config = load()
    has_metadata = brands.load(config).transport() != "none"
    deadline = time.monotonic() + timeout
    names = [*volumes]
    with progress.shown("waiting for volumes", names) as update:
        while True:
            current = status.current(config)
            # A mountpoint's volume may not be listed yet.
            known = common.places(config, current)
            names[:] = (common.name_at(config, word, known) for word in volumes)
            update(current)
            missing = _missing(current, names, has_metadata)
            if not missing and not current["daemon"]:
                missing = list(_silent(config, current, names))
            if not missing:
                return
            if time.monotonic() >= deadline:
                break
            time.sleep(min(_POLL, timeout))
    for line in (f"gave up after {span(timeout)}", *missing):
        output.note(line)
    if not current["daemon"]:
        output.note("the daemon is not running: start it, or run `guestinit refresh`")
    output.exit_if_unwell(missing)


def _missing(current: Status, names: Sequence[str], has_metadata: bool) -> list[str]:
    volumes = {volume["name"]: volume for volume in current["volumes"]}
    if not names:
        # An empty list means "none" only once the sources have been read.
        if current["age"] is None:
            return ["nothing has looked at the volumes since boot"]
        if has_metadata and current["metadata"]["age"] is None:
            return [f"metadata is unread: {current['metadata']['error'] or 'no answer yet'}"]
        names = [name for name, volume in volumes.items() if _is_due(volume)]
    missing = []
    for name in names:
        volume = volumes.get(name)
        if volume is None:
            missing.append(common.no_such_volume(name, list(volumes)))
        elif not volume["ready"]:
            reason = f": {volume['reason']}" if volume["reason"] else ""
            missing.append(f"{name} is {volume['state']}{reason}")
    return missing


def _is_due(volume: VolumeStatus) -> bool:
    return volume["state"] != "unmounting" and not volume["followed"]


def _silent(config: Config, current: Status, names: Sequence[str]) -> Iterator[str]:
    """With no daemon to watch them, being in the mount table does not show that they answer."""
    wanted = (volume for volume in current["volumes"] if not names or volume["name"] in names)
    name_at = {volume["mountpoint"]: volume["name"] for volume in wanted if volume["ready"]}
    mounts = [mount for mount in brands.load(config).observe().nfs if mount.mountpoint in name_at]
    for mount, why in silences(mounts).items():
        yield f"{name_at[mount.mountpoint]} is mounted from {mount.address}, but {why}"
