"""The status document, for a person."""

from collections.abc import Iterator

import click

from guestinit.cli import output
from guestinit.cli.common import Report
from guestinit.logs import span

_WELL = ("mounted", "attached")


def finish(report: Report, as_json: bool = False) -> None:
    """Prints it, and ends the command with the exit code that it calls for."""
    if as_json:
        output.emit_json(report)
    else:
        show(report)
    click.get_current_context().exit(output.OK if report["health"] == "ok" else output.ATTENTION)


def show(report: Report) -> None:
    volumes = [
        (v["name"], v["state"], v["address"], v["mountpoint"], v["origin"])
        for v in report["volumes"]
    ]
    addresses = [(a["address"], a["state"], a["interface"], a["kind"]) for a in report["addresses"]]
    if volumes:
        output.table([("VOLUME", "STATE", "ADDRESS", "MOUNTPOINT", "ORIGIN"), *volumes], coloured=1)
    else:
        output.say("No volumes are known.")
    if addresses:
        output.say("")
        output.table([("ADDRESS", "STATE", "INTERFACE", "KIND"), *addresses], coloured=1)
    for paragraph in (list(_troubles(report)), list(_footer(report))):
        if paragraph:
            output.say("", *paragraph)


def next_step(volume: Report) -> str:
    return str(volume.get("next") or f"guestinit explain {volume['name']}")


def _troubles(report: Report) -> Iterator[str]:
    told = set()
    for volume in report["volumes"]:
        if volume["reason"] or volume["state"] not in _WELL:
            yield f"{volume['name']}: {volume['reason'] or volume['state']}"
            if volume.get("next") or volume["state"] not in _WELL:
                yield f"  next: {next_step(volume)}"
            told.add(volume["reason"])
    for address in report["addresses"]:
        if address["reason"]:
            yield f"{address['address']}: {address['reason']}"
    for problem in report.get("problems", ()):
        if problem["message"] not in told:
            yield f"{problem['subject']}: {problem['message']}"
    for name, source in report.get("sources", {}).items():
        if source["error"] and source["error"] != report["metadata"]["error"]:
            yield f"{name}: {source['error']}"


def _footer(report: Report) -> Iterator[str]:
    metadata = report["metadata"]
    facts = []
    if metadata["error"]:
        facts.append(f"failing: {metadata['error']}")
    if metadata["age"] is not None:
        facts.append(f"last read {span(metadata['age'])} ago")
    if facts:
        if metadata["budget"] is not None:
            facts.append(f"budget {metadata['budget']}")
        if metadata.get("next_fetch"):
            facts.append(f"next fetch in {span(metadata['next_fetch'])}")
        yield f"Metadata: {'; '.join(facts)}."
    if not report["daemon"]:
        yield "The daemon is not running, so a volume that moves will not be followed."
    if report["age"] is None:
        yield "Nothing has looked at the volumes since boot: run `guestinit refresh`."
    elif report["age"] > 60 or (not report["daemon"] and report["age"] > 5):
        yield f"This is how things stood {span(report['age'])} ago."
