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


def render(report: Status) -> str:
    volumes = {volume["name"]: volume for volume in report["volumes"]}
    addresses = {address["address"]: address for address in report["addresses"]}
    sources = report.get("sources", {})
    failing = {name: {"up": not source.get("error")} for name, source in sources.items()}
    metadata = report["metadata"]
    in_use = {name: volume.get("address") for name, volume in volumes.items()}
    pending = {name: p["address"] for name, v in volumes.items() if (p := v.get("pending"))}
    overdue = {name for name, volume in volumes.items() if volume.get("overdue")}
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
        ("volume_cause", "1 for the cause, while a volume is not simply mounted."): [
            ({"volume": name, "cause": c}, 1)
            for name, v in volumes.items()
            if (c := v.get("cause"))
        ],
        ("volume_moves_total", "Moves to another address."): _each("volume", volumes, "moves"),
        ("volume_stall_seconds_total", "Time for which a volume's server was silent."): _each(
            "volume", volumes, "stall_seconds"
        ),
        ("volume_address", "1 for the address that a volume is mounted from."): _placed(in_use),
        ("volume_announced_address", "1 for the address that it is meant to use."): _placed(
            in_use | pending
        ),
        ("volume_move_overdue", "1 if an announced move has waited for 30 s."): [
            ({"volume": name}, name in overdue) for name in volumes
        ],
        ("volume_stranded_locks", "1 if a move may have stranded version 3 locks."): _each(
            "volume", volumes, "stranded_locks"
        ),
        ("volume_lost_locks", "1 while a program holds a lock that its server has lost."): [
            ({"volume": name}, bool(volume.get("lost_locks"))) for name, volume in volumes.items()
        ],
        ("volume_relayed", "1 while a zone reaches the volume through its relay."): [
            ({"volume": name}, bool(volume.get("relayed_from"))) for name, volume in volumes.items()
        ],
        ("volume_redirected", "1 while the mount depends on a redirect."): [
            ({"volume": name}, bool(v.get("redirected_from"))) for name, v in volumes.items()
        ],
        ("volume_followed", "1 for a mount that somebody else has made."): _each(
            "volume", volumes, "followed"
        ),
        ("volume_unprotected", "1 if it would not be followed if it moved."): [
            ({"volume": name}, bool(volume.get("unprotected"))) for name, volume in volumes.items()
        ],
        ("server_mounts", "NFS mounts from an address, whoever made them."): [
            ({"address": address}, count) for address, count in report.get("servers", {}).items()
        ],
        ("report_timestamp_seconds", "When this file was written."): [({}, int(time.time()))],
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


def _placed(addresses: Mapping[str, Optional[str]]) -> Iterator[_Sample]:
    return (({"volume": name, "address": at}, 1) for name, at in addresses.items() if at)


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
