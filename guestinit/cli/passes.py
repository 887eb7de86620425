"""The commands that make the agent act."""

import click

from guestinit import brands, front
from guestinit.cli import output, progress, report
from guestinit.cli.common import Load, json_option, require_root, timeout_option
from guestinit.relay import become
from guestinit.runtime import logs


@click.command()
@timeout_option(30)
@click.pass_obj
def boot(load: Load, timeout: float) -> None:
    """Mount what can be mounted, within a time limit.

    Init calls this. Volumes mount in parallel. Those that are not ready in time are left to the
    daemon, and the exit code is then 3.

    \b
    Example:
      guestinit boot --timeout 10
    """
    config = load()
    require_root("mount volumes")
    with progress.shown("mounting volumes") as update:
        result = front.boot(config, timeout, update)
    # Init starts the daemon next, so its absence is not worth a warning.
    report.finish({**result, "daemon": True})


@click.command()
@click.pass_obj
def run(load: Load) -> None:
    """Run the daemon in the foreground.

    It mounts whatever is missing and then follows changes. SIGHUP makes it read its configuration
    again. Stopping it leaves every mount in place.

    \b
    Example:
      guestinit run
    """
    logs.setup(daemon=True)
    load()
    require_root("run the daemon")
    front.run(load)


@click.command()
@click.option("--list", "only_list", is_flag=True, help="Say which relays there are, and exit.")
@click.pass_obj
def relay(load: Load, only_list: bool) -> None:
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
@click.pass_obj
def refresh(load: Load, as_json: bool) -> None:
    """Look for changes now and apply them.

    Goes through the daemon if one is running. With the request budget spent, it works from the
    cache and says when the next fetch is due.

    \b
    Example:
      guestinit refresh --json
    """
    config = load()
    require_root("refresh")
    with progress.shown("looking for changes") as update:
        result = front.refresh(config, update)
    report.finish(result, as_json)


@click.command()
@timeout_option(20)
@click.pass_obj
def shutdown(load: Load, timeout: float) -> None:
    """Unmount cleanly before the network goes.

    Init calls this. It unmounts the volumes that guestinit mounted, forces nothing and reads no
    metadata. The exit code is 3 if one had to be left.

    \b
    Example:
      guestinit shutdown --timeout 10
    """
    config = load()
    require_root("unmount volumes")
    with progress.shown("unmounting volumes"):
        result = front.shutdown(config, timeout)
    for volume in result["volumes"]:
        output.say(f"{volume['name']}: {volume['reason'] or volume['state']}")
    output.exit_if_unwell(result["health"] != "ok")
