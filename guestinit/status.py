"""How things stand, without a request, a lock or root: the kernel's table, the cached lists, and
what the last pass found out about the servers."""

import os
import time
from dataclasses import replace
from typing import Any, Callable, Optional

from guestinit import report
from guestinit.addresses import Addresses, Outcome
from guestinit.agent import floating, mountpoints
from guestinit.agent.memory import Claims
from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.plan import Decision, Observed, plan
from guestinit.report import Document
from guestinit.sources import Caller, Sources
from guestinit.store import Store

STATUS_FILE = "status.json"
HEARTBEAT = 15  # seconds after which a daemon writes it again, changed or not
_DEAD_AFTER = 4 * HEARTBEAT
_VOLUME_FIELDS = report.volume_status(Decision("", "", "waiting")).keys()


def open_sources(config: Config, brand: Brand, caller: Caller, wake: Callable[[], None]) -> Sources:
    transport = config.metadata.transport
    transport = brand.metadata_transport() if transport == "auto" else transport
    return Sources(config, brand.machine(), transport, wake, caller)


def status(config: Config, brand: Brand) -> Document:
    machine = brand.machine()
    sources = open_sources(config, brand, Caller.COMMAND, lambda: None)
    parts = report.sources(sources.report())
    last = Store(config.run_dir, machine.boot).read(STATUS_FILE, _decode)
    age = None if last is None else round(time.monotonic() - last["written"], 1)
    if last and age is not None and age < _DEAD_AFTER and _is_alive(last["pid"]):
        # A daemon wakes for every change in the mount table, and knows more than the caches.
        parts["metadata"]["error"] = last["metadata"]["error"]
        parts |= {part: last[part] for part in ("volumes", "addresses", "problems", "sources")}
        return report.status(brand.name, True, age, **parts)

    table = brand.observe()
    wanted = mountpoints.resolve(sources.wanted(), table)
    observed = Observed(table, claims=Claims(config, machine).by_path, paused=config.paused)
    decisions = plan(wanted, observed).decisions
    earlier = {(v["name"], v["mountpoint"]): v for v in last["volumes"]} if last else {}
    addresses = Outcome()
    if config.addresses_enabled:
        addresses = Addresses(config, brand.address_backend).preview(
            *floating.inputs(sources, table)
        )
    problems = report.problems(config, wanted, addresses)
    if not (wanted.complete or problems or parts["metadata"]["error"]):
        message = "it has not been read yet; `guestinit refresh` reads it"
        problems.append({"subject": "metadata", "message": message})
    return report.status(
        brand.name,
        False,
        age,
        volumes=[_recall(d, earlier.get((d.name, d.mountpoint))) for d in decisions],
        addresses=list(addresses.statuses),
        problems=problems,
        **parts,
    )


def _recall(decision: Decision, earlier: Optional[Document]) -> Document:
    """The last pass's word on a volume holds while the mount table agrees with it."""
    if decision.state == "waiting":
        decision = replace(decision, reason="not mounted yet", next="guestinit refresh")
    entry = report.volume_status(decision)
    if decision.state not in ("mounted", "waiting") or earlier is None:
        return entry
    is_lasting = earlier["state"] in ("mounted", "unreachable", "stale", "blocked", "waiting")
    return earlier if is_lasting and earlier["address"] == entry["address"] else entry


def _decode(document: Any) -> Document:
    """Raises if anything that is used is missing or of the wrong kind."""
    return {
        "written": float(document["written"]),
        "pid": int(document["pid"] or 0),
        "volumes": [{field: v[field] for field in _VOLUME_FIELDS} for v in document["volumes"]],
        "addresses": [{**a, "state": a["state"]} for a in document["addresses"]],
        "problems": [
            {"subject": p["subject"], "message": p["message"]} for p in document["problems"]
        ],
        "sources": {name: {**source} for name, source in document["sources"].items()},
        "metadata": {"error": document["metadata"]["error"]},
    }


def _is_alive(pid: int) -> bool:
    if pid <= 0:
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True
