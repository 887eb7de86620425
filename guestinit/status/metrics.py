"""The status document in Prometheus's text format, for node_exporter's textfile collector."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Optional, get_args

from guestinit import __version__
from guestinit.plan.data import State
from guestinit.runtime.terminal import printable
from guestinit.status.documents import Status

VOLUME_STATES = get_args(State)
ADDRESS_STATES = ("attaching", "attached", "detaching", "blocked", "invalid")

_Sample = tuple[Mapping[str, str], Optional[float]]


def render(report: Status) -> str:
    volumes = {volume["name"]: volume for volume in report["volumes"]}
    addresses = {address["address"]: address for address in report["addresses"]}
    sources = report.get("sources", {})
    failing = {name: {"up": not source.get("error")} for name, source in sources.items()}
    metadata = report["metadata"]
    families: dict[tuple[str, str], Iterable[_Sample]] = {
        ("info", "The agent's version and brand."): [
            ({"version": __version__, "brand": report["brand"]}, 1)
        ],
        ("healthy", "1 if nothing needs attention."): [({}, report["health"] == "ok")],
        ("problems", "Entries and values that were refused."): [
            ({}, len(report.get("problems", ())))
        ],
        ("volume_state", "1 for the state that a volume is in."): _states(
            "volume", volumes, VOLUME_STATES
        ),
        ("volume_moves_total", "Moves to another address."): _each("volume", volumes, "moves"),
        ("volume_stall_seconds_total", "Time for which a volume's server was silent."): _each(
            "volume", volumes, "stall_seconds"
        ),
        ("address_state", "1 for the state that an address is in."): _states(
            "address", addresses, ADDRESS_STATES
        ),
        ("metadata_age_seconds", "Time since metadata was last read."): [({}, metadata["age"])],
        ("metadata_budget_fetches", "Fetches left in the budget."): [({}, metadata["budget"])],
        ("source_fetches_total", "Fetches from a source."): _each("source", sources, "fetches"),
        ("source_errors_total", "Fetches that failed."): _each("source", sources, "errors"),
        ("source_up", "1 unless a source's last fetch failed."): _each("source", failing, "up"),
    }
    return "".join(
        f"{line}\n"
        for (name, meaning), samples in families.items()
        for line in _family(f"guestinit_{name}", meaning, samples)
    )


def _each(label: str, items: Mapping[str, Any], field: str) -> Iterator[_Sample]:
    return (({label: name}, item.get(field) or 0) for name, item in items.items())


def _states(label: str, items: Mapping[str, Any], states: Iterable[str]) -> Iterator[_Sample]:
    for name, item in items.items():
        yield from (({label: name, "state": state}, item["state"] == state) for state in states)


def _family(name: str, meaning: str, samples: Iterable[_Sample]) -> Iterator[str]:
    yield f"# HELP {name} {meaning}"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        if value is not None:
            pairs = ",".join(f'{key}="{_escape(text)}"' for key, text in labels.items())
            yield f"{name}{{{pairs}}} {value:.12g}" if pairs else f"{name} {value:.12g}"


def _escape(text: object) -> str:
    return printable(str(text)).replace("\\", "\\\\").replace('"', '\\"')
