"""Rehearses a move."""

import click

from guestinit import front
from guestinit.cli import output, progress
from guestinit.cli.common import Load, checked, json_option, names_of, volume_argument
from guestinit.config import Config
from guestinit.inputs import values
from guestinit.status.documents import Verification

_SERVERS = {
    "same-server": "the server that the mount is using, still running",
    "same-data": "not known to be the server in use, and has the same data, lacking nothing",
}


@click.command()
@volume_argument
@click.argument("address", callback=checked(values.address))
@json_option
@click.pass_obj
def check(load: Load, volume: str, address: str, as_json: bool) -> None:
    """Find out whether a volume could move to an address.

    Runs the whole proof, for every mount that would go along, and changes nothing. Exits 0 if the
    address would do, and 3 with the reason if not.

    \b
    Example:
      guestinit check data 192.0.2.11
    """
    config = load()
    (volume,) = names_of(config, [volume], may_fetch=True)
    result = rehearse(config, volume, address)
    if as_json:
        output.emit_json(result)
    else:
        show(result)
    output.exit_if_unwell(not result["ok"])


def rehearse(config: Config, volume: str, address: str) -> Verification:
    with progress.shown(f"asking {address}"):
        return front.check(config, volume, address)


def show(result: Verification) -> None:
    name, address, strategy = result["volume"], result["address"], result["strategy"]
    if not result["ok"]:
        output.say(f"{name} cannot use {address} ({result['cause']}): {result['reason']}")
        output.say(f"  next: {result['next']}")
    elif strategy is None:
        output.say(f"{name} is at {address} already, and the proof holds.")
    elif strategy == "mount":
        output.say(f"{name} is not mounted, and can be mounted from {address}.")
    else:
        files = "Files stay open" if result["files_stay_open"] else "No file may be open then"
        output.say(f"{name} can move to {address}, by {strategy}. {files}.")
    if result["server"] in _SERVERS:
        output.say(f"{address} is {_SERVERS[result['server']]}.")
    if result["mounts"][1:]:
        output.say("", "These mounts move together:")
        output.table(
            [
                (f"  {m['mountpoint'] or '(another namespace)'}", m["cause"] or "ok", m["detail"])
                for m in result["mounts"]
            ]
        )
    output.say(*(f"Warning: {warning}" for warning in result["warnings"]))
