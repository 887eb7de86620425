"""The status document in Prometheus's text format, for node_exporter's textfile collector."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Optional, get_args

from guestinit import __version__
from guestinit.plan.data import State
from guestinit.runtime.terminal import printable
from guestinit.status.documents import Status

VOLUME_STATES = get_args(State)
ADDRESS_STATES = ("attaching", "attached", "detaching", "blocked", "invalid")

_Sample = tuple[Mapping[str, str], Optional[float]]
_Family = tuple[str, str, Iterable[_Sample]]  # its name, meaning and samples

# The metrics that are one field of each volume, or 1 if that field says anything.
_OF_EACH_VOLUME = {
    "moves_total": ("moves", "Moves to another address."),
    "stall_seconds_total": ("stall_seconds", "Time for which a volume's server was silent."),
    "move_overdue": ("overdue", "1 if an announced move has waited for 30 s."),
    "stranded_locks": ("stranded_locks", "1 if a move may have stranded version 3 locks."),
    "lost_locks": ("lost_locks", "1 while a program holds a lock that its server has lost."),
    "relayed": ("relayed_from", "1 while a zone reaches the volume through its relay."),
    "redirected": ("redirected_from", "1 while the mount depends on a redirect."),
    "followed": ("followed", "1 for a mount that somebody else has made."),
    "unprotected": ("unprotected", "1 if it would not be followed if it moved."),
}


def render(report: Status) -> str:
    families = (*_of_the_agent(report), *_of_volumes(report), *_of_sources(report))
    return "".join(f"{line}\n" for family in families for line in _lines(*family))


def _of_the_agent(report: Status) -> Iterator[_Family]:
    info = {"version": __version__, "brand": report["brand"]}
    addresses = {address["address"]: address for address in report["addresses"]}
    yield "info", "The agent's version and brand.", [(info, 1)]
    yield "healthy", "1 if nothing needs attention.", [({}, report["health"] == "ok")]
    yield "problems", "Entries and values that were refused.", [({}, len(report["problems"]))]
    yield "report_timestamp_seconds", "When this file was written.", [({}, int(time.time()))]
    states = _states("address", addresses, ADDRESS_STATES)
    yield "address_state", "1 for the state that an address is in.", states
    counts = (({"address": address}, count) for address, count in report["servers"].items())
    yield "server_mounts", "NFS mounts from an address, whoever made them.", counts


def _of_volumes(report: Status) -> Iterator[_Family]:
    volumes = {volume["name"]: volume for volume in report["volumes"]}
    states = _states("volume", volumes, VOLUME_STATES)
    yield "volume_state", "1 for the state that a volume is in.", states
    causes = _labelled("cause", {name: volume["cause"] for name, volume in volumes.items()})
    yield "volume_cause", "1 for the cause, while a volume is not simply mounted.", causes
    in_use = {name: volume["address"] for name, volume in volumes.items()}
    pending = {name: p["address"] for name, v in volumes.items() if (p := v["pending"])}
    used, meant = _labelled("address", in_use), _labelled("address", in_use | pending)
    yield "volume_address", "1 for the address that a volume is mounted from.", used
    yield "volume_announced_address", "1 for the address that it is meant to use.", meant
    for name, (field, meaning) in _OF_EACH_VOLUME.items():
        yield f"volume_{name}", meaning, _each("volume", volumes, field)


def _of_sources(report: Status) -> Iterator[_Family]:
    sources, metadata = report["sources"], report["metadata"]
    up = (({"source": name}, not source["error"]) for name, source in sources.items())
    yield "metadata_age_seconds", "Time since metadata was last read.", [({}, metadata["age"])]
    yield "metadata_budget_fetches", "Fetches left in the budget.", [({}, metadata["budget"])]
    yield "source_fetches_total", "Fetches from a source.", _each("source", sources, "fetches")
    yield "source_errors_total", "Fetches that failed.", _each("source", sources, "errors")
    yield "source_up", "1 unless a source's last fetch failed.", up


def _each(label: str, items: Mapping[str, Any], field: str) -> Iterator[_Sample]:
    for name, item in items.items():
        yield {label: name}, 1 if isinstance(item[field], str) else item[field] or 0


def _labelled(label: str, values: Mapping[str, Optional[str]]) -> Iterator[_Sample]:
    return (({"volume": name, label: value}, 1) for name, value in values.items() if value)


def _states(label: str, items: Mapping[str, Any], states: Iterable[str]) -> Iterator[_Sample]:
    for name, item in items.items():
        yield from (({label: name, "state": state}, item["state"] == state) for state in states)


def _lines(family: str, meaning: str, samples: Iterable[_Sample]) -> Iterator[str]:
    name = f"guestinit_{family}"
    yield f"# HELP {name} {meaning}"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        if value is not None:
            pairs = ",".join(f'{key}="{_escape(text)}"' for key, text in labels.items())
            yield f"{name}{{{pairs}}} {value:.12g}" if pairs else f"{name} {value:.12g}"


def _escape(text: object) -> str:
    return printable(str(text)).replace("\\", "\\\\").replace('"', '\\"')
