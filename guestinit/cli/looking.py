"""The commands that change nothing."""

import time
from collections.abc import Sequence

import click

from guestinit import front
from guestinit.cli import output, progress, report
from guestinit.cli.common import (
    Load,
    Report,
    json_option,
    no_such_volume,
    timeout_option,
    volume_argument,
    volumes_argument,
)
from guestinit.logs import span

_POLL = 0.25


@click.command()
@json_option
@click.pass_obj
def status(load: Load, as_json: bool) -> None:
    """Show each volume's state, and what to do about it.

    Makes no request and touches no mount, so it answers even when every server is dead. Needs
    neither root nor the daemon.

    \b
    Example:
      guestinit status --json
    """
    report.finish(front.status(load()), as_json)


@click.command()
@json_option
@click.pass_obj
def plan(load: Load, as_json: bool) -> None:
    """Show what is wanted and what would be done.

    Changes no mount or address. Reads metadata within the request budget.

    \b
    Example:
      guestinit --config ./trial.toml plan
    """
    config = load()
    with progress.shown("asking sources and servers"):
        result = front.plan(config)
    if as_json:
        output.emit_json(result)
    else:
        _show_plan(result)
    if result["problems"]:
        click.get_current_context().exit(output.ATTENTION)


@click.command()
@volume_argument
@json_option
@click.pass_obj
def explain(load: Load, volume: str, as_json: bool) -> None:
    """Show why a volume is where it is.

    Lists what each source says, each candidate address, why it was taken or passed over, and what
    happens next.

    \b
    Example:
      guestinit explain data
    """
    config = load()
    with progress.shown("asking sources and servers"):
        result = front.explain(config, volume)
    if as_json:
        output.emit_json({"format": 1, **result})
    else:
        _show_explanation(result)
    if result["volume"]["state"] != "mounted":
        click.get_current_context().exit(output.ATTENTION)


@click.command()
@volumes_argument
@timeout_option(60)
@click.pass_obj
def wait(load: Load, volumes: Sequence[str], timeout: float) -> None:
    """Wait until volumes are mounted and answering.

    With no name, waits for all of them. Mounts nothing itself. If the time runs out, it says what
    is missing and exits 3.

    \b
    Example:
      guestinit wait data logs --timeout 120
    """
    config = load()
    deadline = time.monotonic() + timeout
    with progress.shown("waiting for volumes", volumes) as update:
        while True:
            current = front.status(config)
            update(current)
            missing = _missing(current, volumes)
            if not missing:
                return
            if time.monotonic() >= deadline:
                break
            time.sleep(min(_POLL, timeout))
    for line in (f"gave up after {span(timeout)}", *missing):
        output.note(line)
    if not current["daemon"]:
        output.note("the daemon is not running: start it, or run `guestinit refresh`")
    click.get_current_context().exit(output.ATTENTION)


def _missing(current: Report, names: Sequence[str]) -> list[str]:
    volumes = {volume["name"]: volume for volume in current["volumes"]}
    if not names:
        # An empty list means "none" only once the sources have been read.
        if current["age"] is None:
            return ["nothing has looked at the volumes since boot"]
        if current["metadata"]["error"] and current["metadata"]["age"] is None:
            return [f"the list of volumes is unknown: {current['metadata']['error']}"]
        names = [name for name, volume in volumes.items() if volume["state"] != "unmounting"]
    missing = []
    for name in names:
        volume = volumes.get(name)
        if volume is None:
            missing.append(no_such_volume(name, list(volumes)))
        elif not volume.get("ready", volume["state"] == "mounted"):
            reason = f": {volume['reason']}" if volume["reason"] else ""
            missing.append(f"{name} is {volume['state']}{reason}")
    return missing


def _show_plan(result: Report) -> None:
    columns = ("name", "nfsvolume", "mountpoint", "mode", "options", "origin")
    rows = [[volume[column] or None for column in columns] for volume in result["volumes"]]
    if rows:
        output.table([("VOLUME", *map(str.upper, columns[1:])), *rows])
    else:
        output.say("No volumes are wanted.")
    output.say("", "Would do:" if result["actions"] else "Nothing to do.")
    for action in result["actions"]:
        subject = action.get("volume") or action.get("address")
        place = f" at {action['address']}" if action.get("volume") and action.get("address") else ""
        why = f": {action['reason']}" if action.get("reason") else ""
        output.say(f"  {action['action']} {subject}{place}{why}")
    if result["problems"]:
        output.say(
            "", "Problems:", *(f"  {p['subject']}: {p['message']}" for p in result["problems"])
        )


def _show_explanation(result: Report) -> None:
    volume, wanted = result["volume"], result["wanted"]
    place = f" at {volume['address']}" if volume["address"] else ""
    reason = f": {volume['reason']}" if volume["reason"] else ""
    output.say(f"{volume['name']} is {volume['state']}{place}{reason}")
    if wanted:
        options = ",".join(filter(None, (wanted["mode"], wanted["options"])))
        output.say(f"Wanted: {wanted['nfsvolume']} on {wanted['mountpoint']} ({options})")
    sources = [
        (f"  {source['origin']}", " ".join(f"{k}={v}" for k, v in source["fields"].items()))
        for source in result["sources"]
    ]
    output.say("", "Sources, weakest first:" if sources else "No source lists it.")
    output.table(sources)
    candidates = [
        (f"  {c['address']}", c["source"], c["verdict"], _outcome(c)) for c in result["candidates"]
    ]
    output.say("", "Candidates:" if candidates else "No address is known for it.")
    if candidates:
        output.table([("  ADDRESS", "SOURCE", "VERDICT", "OUTCOME"), *candidates])
    output.say(*(f"  {note}" for note in result["notes"]), "", f"Next: {result['next']}")


def _outcome(candidate: Report) -> str:
    return ": ".join(filter(None, (candidate["outcome"], candidate["detail"])))
