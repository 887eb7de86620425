"""The commands that make the agent act."""

import time
from contextlib import suppress

import click

from guestinit import brands
from guestinit.agent import control, daemon, early
from guestinit.cli import driving, output, progress, report
from guestinit.cli.common import json_option, load, require_root, timeout_option
from guestinit.errors import GuestinitError
from guestinit.relay import become
from guestinit.runtime import logs
from guestinit.status import documents
from guestinit.volumes.claims import Claims
from guestinit.volumes.shutdown import unmount_all


@click.command()
@timeout_option(30)
@click.option("--forwards", is_flag=True, help="Only set up [follow.forward], and mount nothing.")
def boot(timeout: float, forwards: bool) -> None:
    """Mount what can be mounted, within a time limit.

    Init calls this. Volumes mount in parallel. Those that are not ready in time are left to the
    daemon, and the exit code is then 3.

    \b
    Example:
      guestinit boot --timeout 10
    """
    if forwards:
        config = load("forward addresses")
        found = early.forward(config, timeout) if config.follow.forward else []
        output.say(*(f"{each['address']}: {each['reason']}" for each in found if each["reason"]))
        output.exit_if_unwell(any(each["reason"] for each in found))
        return
    result = driving.carry_out(load("mount volumes"), "mounting volumes", timeout, command="boot")
    # Init starts the daemon next, so its absence is not worth a warning.
    report.finish({**result, "daemon": True})


@click.command()
def run() -> None:
    """Run the daemon in the foreground.

    It mounts whatever is missing and then follows changes. SIGHUP makes it read its configuration
    again. Stopping it leaves every mount in place.

    \b
    Example:
      guestinit run
    """
    logs.setup(daemon=True)
    load("run the daemon")
    daemon.run(load)


@click.command()
@click.option("--list", "only_list", is_flag=True, help="Say which relays there are, and exit.")
def relay(only_list: bool) -> None:
    """Run a zone's relay in the foreground.

    Init calls this, when the daemon has to move a volume with its files open.

    \b
    Example:
      guestinit relay --list
    """
    if only_list:
        output.say(*brands.load(load()).leftovers())
        return
    require_root("run the relay")
    become()


@click.command()
@json_option
def refresh(as_json: bool) -> None:
    """Look for changes now and apply them.

    Goes through the daemon if one is running. With the request budget spent, it works from the
    cache and says when the next fetch is due.

    \b
    Example:
      guestinit refresh --json
    """
    result = driving.carry_out(load("refresh"), "looking for changes", command="refresh")
    report.finish(result, as_json)


@click.command()
@timeout_option(20)
def shutdown(timeout: float) -> None:
    """Unmount cleanly before the network goes.

    Init calls this. It unmounts the volumes that guestinit mounted, forces nothing and reads no
    metadata. The exit code is 3 if one had to be left.

    \b
    Example:
      guestinit shutdown --timeout 10
    """
    config = load("unmount volumes")
    deadline = time.monotonic() + timeout - driving.MARGIN
    with progress.shown("unmounting volumes"):
        # A daemon would mount them again.
        with suppress(GuestinitError):
            control.ask(config.run_dir, {"command": "quit"}, timeout / 8)
        control.lock(config.run_dir).hold(timeout / 8)  # until the process ends
        guest = brands.load(config)
        left = unmount_all(guest, Claims(config, guest.machine()), deadline - time.monotonic())
    for volume in map(documents.volume_status, left):
        output.say(f"{volume['name']}: {volume['reason'] or volume['state']}")
    output.exit_if_unwell(left)
