"""The `status` command, and the status document for a person. It must be quick to load."""

from collections.abc import Iterator, Sequence
from typing import Optional

import click

from guestinit.cli import output
from guestinit.cli.common import json_option, load
from guestinit.model import AddressStatus, listed
from guestinit.runtime.logs import span
from guestinit.status import current
from guestinit.status.documents import Status

_MOST_NAMES = 5


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show each volume's state, and what to do about it.

    Asks no source and touches no mount, so it answers even when every server is dead. Needs
    neither root nor the daemon. With the daemon stopped it calls each server once, and exits 3 if
    one is silent or a mount depends on the daemon.

    \b
    Example:
      guestinit status --json
    """
    config = load()
    now = current(config)
    if not now["daemon"]:
        from guestinit.status.unwatched import examined

        now = examined(config, now)
    elif config.overrides_error and all(p["subject"] != "overrides" for p in now["problems"]):
        # The daemon reads the file only when it is told to.
        now["problems"].append({"subject": "overrides", "message": config.overrides_error})
        now["health"] = "degraded"
    finish(now, as_json)


def finish(report: Status, as_json: bool = False) -> None:
    """Prints it, and ends the command with the exit code that it calls for."""
    output.present(report, show, as_json)
    output.exit_if_unwell(report["health"] != "ok")


def show(report: Status) -> None:
    volumes = [
        (v["name"], v["state"], v["address"], v["mountpoint"], v["origin"])
        for v in report["volumes"]
    ]
    if volumes:
        output.table([("VOLUME", "STATE", "ADDRESS", "MOUNTPOINT", "ORIGIN"), *volumes], coloured=1)
    else:
        output.say("No volumes are known.")
    if forwards := [(f["address"], f["name"], f["target"]) for f in report.get("forwards", ())]:
        output.say("")
        output.table([("FORWARDED", "NAME", "NEW MOUNTS GO TO"), *forwards])
    if report["addresses"]:
        output.say("")
        show_addresses(report["addresses"])
    for paragraph in (list(_troubles(report)), list(_footer(report))):
        if paragraph:
            output.say("", *paragraph)


def show_addresses(addresses: Sequence[AddressStatus]) -> None:
    rows = [(a["address"], a["state"], a["interface"], a["kind"]) for a in addresses]
    output.table([("ADDRESS", "STATE", "INTERFACE", "KIND"), *rows], coloured=1)


def _troubles(report: Status) -> Iterator[str]:
    # One dead server is one paragraph, however many volumes it has.
    sharing: dict[tuple[str, Optional[str]], list[str]] = {}
    for volume in report["volumes"]:
        name, is_well = volume["name"], volume["state"] == "mounted"
        if volume["reason"] or not is_well:
            step = volume["next"] or (None if is_well else f"guestinit explain {name}")
            sharing.setdefault((volume["reason"] or volume["state"], step), []).append(name)
    for (reason, step), names in sharing.items():
        yield f"{listed(names, _MOST_NAMES)}: {reason}"
        if step:
            yield f"  next: {step}"
    for volume in report["volumes"]:
        if (pending := volume["pending"]) and volume["overdue"]:
            since = f" since {pending['since']}" if pending["since"] else ""
            yield f"{volume['name']}: the move to {pending['address']} has been due{since}"
    told = {reason for reason, _ in sharing}
    for address in report["addresses"]:
        if address["reason"]:
            yield f"{address['address']}: {address['reason']}"
    for forward in report.get("forwards", ()):
        if forward["reason"]:
            yield f"{forward['address']}: {forward['reason']}"
        if forward["next"]:
            yield f"  next: {forward['next']}"
    for problem in report["problems"]:
        if problem["message"] not in told:
            yield f"{problem['subject']}: {problem['message']}"
    for name, source in report["sources"].items():
        if source["error"] and source["error"] not in (*told, report["metadata"]["error"]):
            yield f"{name}: {source['error']}"
    if report["metadata"]["error"]:
        yield f"metadata: {report['metadata']['error']}"
        yield "  next: guestinit doctor"


def _footer(report: Status) -> Iterator[str]:
    metadata = report["metadata"]
    if metadata["age"] is not None or metadata["error"]:
        read = "never read" if metadata["age"] is None else f"read {span(metadata['age'])} ago"
        due = f"; next fetch in {span(metadata['next_fetch'])}" if metadata["next_fetch"] else ""
        yield f"Metadata: {read}; {metadata['budget']} left in the budget{due}."
    if not report["daemon"]:
        yield "The daemon is not running, so a volume that moves will not be followed."
    if report["age"] is None:
        yield "Nothing has looked at the volumes since boot: run `guestinit refresh`."
    elif report["age"] > 60 or (not report["daemon"] and report["age"] > 5):
        yield f"This is how things stood {span(report['age'])} ago."
