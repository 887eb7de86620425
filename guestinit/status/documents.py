"""The JSON documents that commands print. docs/schemas describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Check, Problem, Verdict, Volume, Wanted

if TYPE_CHECKING:  # `status` needs none of them while the daemon runs
    from guestinit.addresses import Outcome
    from guestinit.plan import Decision, Observed
    from guestinit.sources import MetadataReport

FORMAT = 1
Document = dict[str, Any]


class VolumeStatus(NamedTuple):
    name: str
    mountpoint: Optional[str]
    state: str
    address: Optional[str]
    origin: Optional[str]
    reason: Optional[str]
    next: Optional[str]
    ready: bool
    moves: int
    stall_seconds: float


def volume_status(decision: Decision, moves: int = 0, stall_seconds: float = 0) -> Document:
    mount = decision.mount
    is_wanted_one = mount and decision.volume and decision.volume.export == mount.export
    return VolumeStatus(
        decision.name,
        decision.mountpoint or None,
        decision.state,
        mount.address if mount else None,
        decision.origin,
        decision.reason,
        decision.next,
        bool(is_wanted_one and not decision.trouble and decision.state != "moving"),
        moves,
        round(stall_seconds, 2),
    )._asdict()


def problems(config: Config, wanted: Wanted, addresses: Outcome) -> list[Document]:
    damaged = [Problem("overrides", config.overrides_error)] if config.overrides_error else []
    return [problem._asdict() for problem in (*damaged, *wanted.problems, *addresses.problems)]


def sources(report: MetadataReport) -> Document:
    def rounded(seconds: Optional[float]) -> Optional[float]:
        return None if seconds is None else round(seconds, 1)

    return {
        "metadata": {
            "age": rounded(report.age),
            "budget": report.budget,
            "error": report.error,
            "next_fetch": rounded(report.next_fetch),
        },
        "sources": {name: source._asdict() for name, source in report.sources.items()},
    }


def status(brand: str, daemon: bool, age: Optional[float], **parts: Any) -> Document:
    """`parts` are the volumes, addresses, problems, metadata and sources."""
    is_well = (
        all(volume["state"] == "mounted" for volume in parts["volumes"])
        and all(address["state"] == "attached" for address in parts["addresses"])
        and not parts["problems"]
        and not parts["metadata"]["error"]
    )
    health = "ok" if is_well else "degraded"
    return {
        "format": FORMAT,
        "brand": brand,
        "health": health,
        **parts,
        "daemon": daemon,
        "age": age,
    }


def wanted_volume(volume: Volume) -> Document:
    return {
        "name": volume.name,
        "nfsvolume": volume.nfsvolume,
        "mountpoint": volume.mountpoint,
        "mode": volume.mode,
        "options": ",".join(volume.options),
        "origin": volume.origin,
    }


def plan(
    wanted: Wanted, decisions: Sequence[Decision], addresses: Outcome, found: list[Document]
) -> Document:
    actions = [
        {
            "action": decision.action.kind,
            "volume": decision.name,
            "address": decision.action.address,
        }
        for decision in decisions
        if decision.action
    ]
    return {
        "format": FORMAT,
        "volumes": [wanted_volume(volume) for volume in wanted.volumes],
        "actions": [*actions, *addresses.actions],
        "problems": found,
        "held": [
            {"volume": decision.name, "state": decision.state, "reason": decision.reason}
            for decision in decisions
            if not decision.action and decision.state not in ("mounted", "invalid")
        ],
    }


def explanation(
    decision: Decision,
    observed: Observed,
    entry: Document,
    listings: Sequence[Mapping[str, Any]],
    warning: Optional[Check],
) -> Document:
    candidates = observed.candidates.get(decision.name)
    findings = {q.address: f for q, f in observed.findings.items() if q.name == decision.name}
    listed = {c.address: c.source for c in candidates.found} if candidates else {}
    current, action = decision.mount.address if decision.mount else None, decision.action
    rows = []
    for address in dict.fromkeys(filter(None, [current, *listed])):
        finding = findings.get(address)
        verdict = finding and finding.verdict
        if action and action.address == address:
            outcome = f"taken: {action.why}"
        elif address == current:
            outcome = "in use" if not action else "in use, and to be left"
        elif verdict in (Verdict.SILENT, Verdict.REFUSED, Verdict.DIFFERENT):
            outcome = "passed over: it does not serve this volume"
        elif finding:
            outcome = f"passed over: {'another comes first' if action else decision.reason}"
        else:
            outcome = f"not asked: {decision.reason or 'the address in use answers'}"
        rows.append(
            {
                "address": address,
                "source": listed.get(address, "mount table"),
                "verdict": verdict and verdict.value,
                "detail": (finding and finding.detail) or None,
                "outcome": outcome,
            }
        )
    upcoming = action and f"{action.kind} ({action.address}), at the next pass"
    return {
        "format": FORMAT,
        "volume": entry,
        "wanted": decision.volume and wanted_volume(decision.volume),
        "sources": list(listings),
        "candidates": rows,
        "notes": list(candidates.notes) if candidates else [],
        "warnings": [{"detail": warning.detail, "fix": warning.fix}] if warning else [],
        "next": entry["next"] or upcoming or "nothing: it stays as it is",
    }
