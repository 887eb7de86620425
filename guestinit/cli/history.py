"""The `events` command."""

from typing import Optional

import click

from guestinit import brands
from guestinit.cli import output
from guestinit.cli.common import Load, json_option
from guestinit.status.events import FORMAT, Events, describe

_SCREENFUL = 50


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
@click.pass_obj
def events(load: Load, as_json: bool, follow: bool, last: Optional[int]) -> None:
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
        return output.emit_json({"format": FORMAT, "events": history.read(last)})
    found = history.follow(last) if follow else history.read(last)
    if not found and last:
        output.note("Nothing has changed yet.")
    for event in found:
        if as_json:
            output.emit_json(event, one_line=True)
        else:
            output.say(f"{event['time']}  {describe(event)}")
    return None
