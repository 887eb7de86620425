"""The JSON documents that commands print. docs/schemas describes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Optional, TypedDict

from guestinit.config import Config
from guestinit.model import (
    AddressStatus,
    Check,
    Listing,
    MountTable,
    Problem,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.status.sentences import say, words

if TYPE_CHECKING:  # to read a status, none of them need be loaded
    from guestinit.addresses.reconciler import Outcome
    from guestinit.plan import Decision, Observed
    from guestinit.sources.gather import MetadataReport

FORMAT = 1
OVERDUE_AFTER = 30  # seconds, after which a move that is not made needs attention
_RESTART_THE_HOLDER = "restart the holder, and check the file: another client may have written it"
Row = Mapping[str, Optional[str]]


class PendingStatus(TypedDict):
    address: str
    since: Optional[str]
    reason: str


class VolumeStatus(TypedDict):
    name: str
    mountpoint: Optional[str]
    state: str
    address: Optional[str]
    origin: Optional[str]
    cause: Optional[str]
    reason: Optional[str]
    next: Optional[str]
    ready: bool
    moves: int
    stall_seconds: float
    stranded_locks: bool
    lost_locks: Optional[str]
    pending: Optional[PendingStatus]
    overdue: bool
    relayed_from: Optional[str]
    redirected_from: Optional[str]
    followed: bool
    unprotected: Optional[str]


class ForwardStatus(TypedDict):
    address: str
    name: str
    target: Optional[str]
    cause: Optional[str]
    reason: Optional[str]
    next: Optional[str]


class ProblemStatus(TypedDict):
    subject: str
    message: str


class MetadataStatus(TypedDict):
    age: Optional[float]
    budget: Optional[int]
    error: Optional[str]
    next_fetch: Optional[float]


class SourceStatus(TypedDict):
    fetches: int
    errors: int
    error: Optional[str]


class Status(TypedDict):
    format: int
    brand: str
    health: str
    volumes: list[VolumeStatus]
    addresses: list[AddressStatus]
    problems: list[ProblemStatus]
    metadata: MetadataStatus
    sources: dict[str, SourceStatus]
    daemon: bool
    age: Optional[float]
    servers: dict[str, int]
    forwards: list[ForwardStatus]


class Verification(TypedDict):
    format: int
    volume: str
    address: str
    ok: bool
    cause: Optional[str]
    server: str
    reason: Optional[str]
    next: Optional[str]
    strategy: Optional[str]
    files_stay_open: bool
    mounts: list[Row]
    warnings: list[str]


class Plan(TypedDict):
    format: int
    volumes: list[Row]
    actions: list[Row]
    problems: list[ProblemStatus]
    held: list[Row]


class Explanation(TypedDict):
    format: int
    volume: VolumeStatus
    wanted: Optional[Row]
    sources: list[Listing]
    candidates: list[Row]
    notes: list[str]
    warnings: list[Row]
    next: str


class Shutdown(TypedDict):
    format: int
    health: str
    volumes: list[VolumeStatus]


def volume_status(
    decision: "Decision",
    moves: int = 0,
    stall_seconds: float = 0,
    pending_since: Optional[str] = None,
    is_overdue: bool = False,
) -> VolumeStatus:
    mount, pending, said = decision.mount, None, words(decision)
    if decision.pending:
        why = said.reason or decision.state
        why = f"it is paused; {why}" if decision.state == "paused" else why
        pending = PendingStatus(address=decision.pending.address, since=pending_since, reason=why)
    step = said.step or (_RESTART_THE_HOLDER if decision.locks.lost else None)
    has_answered = decision.trouble is False
    return VolumeStatus(
        name=decision.name,
        mountpoint=decision.mountpoint or None,
        state=decision.state,
        address=mount.address if mount else None,
        origin=decision.origin,
        cause=said.cause or ("locks-lost" if decision.locks.lost else None),
        reason=reason(decision),
        next=step,
        ready=decision.has_its_export and has_answered and decision.state != "moving",
        moves=moves,
        stall_seconds=round(stall_seconds, 2),
        stranded_locks=decision.locks.stranded,
        lost_locks=decision.locks.lost,
        pending=pending,
        overdue=is_overdue,
        relayed_from=mount.first_address if mount and mount.is_relayed else None,
        redirected_from=mount.route.via if mount and mount.is_redirected else None,
        followed=decision.is_followed,
        unprotected=say(decision.unprotected) if decision.unprotected else None,
    )


def reason(decision: "Decision") -> Optional[str]:
    return "; ".join(filter(None, [decision.locks.lost, words(decision).reason])) or None


def is_settled(decision: "Decision") -> bool:
    is_owed = decision.pending or decision.locks.stranded or decision.locks.lost
    return decision.state == "mounted" and not is_owed


def needs_attention(volume: VolumeStatus) -> bool:
    troubles = ("stranded_locks", "lost_locks", "overdue")
    return volume["state"] != "mounted" or any(map(volume.get, troubles))


def problems(
    config: Config, wanted: Wanted, addresses: "Outcome", more: Iterable[tuple[str, str]] = ()
) -> list[ProblemStatus]:
    damaged = [Problem("overrides", config.overrides_error)] if config.overrides_error else []
    found = (*damaged, *wanted.problems, *addresses.problems, *more)
    return [ProblemStatus(subject=subject, message=message) for subject, message in found]


def status(
    brand: str,
    volumes: list[VolumeStatus],
    addresses: Sequence[AddressStatus],
    found: list[ProblemStatus],
    report: "MetadataReport",
    table: MountTable,
    forwards: Sequence[ForwardStatus] = (),
) -> Status:
    """As of now, and with no daemon."""
    is_well = (
        not any(map(needs_attention, volumes))
        and all(address["state"] == "attached" for address in addresses)
        and not any(forward["reason"] for forward in forwards)
        and not (found or report.error)
    )
    return Status(
        format=FORMAT,
        brand=brand,
        health="ok" if is_well else "degraded",
        volumes=volumes,
        addresses=list(addresses),
        problems=found,
        metadata=MetadataStatus(
            age=report.age and round(report.age, 1),
            budget=report.budget,
            error=report.error,
            next_fetch=report.next_fetch and round(report.next_fetch, 1),
        ),
        sources={
            name: SourceStatus(fetches=each.fetches, errors=each.errors, error=each.error)
            for name, each in report.sources.items()
        },
        daemon=False,
        age=0.0,
        servers=dict(Counter(mount.address for mount in table.nfs)),
        forwards=list(forwards),
    )


def wanted_volume(volume: Volume) -> Row:
    return {
        "name": volume.name,
        "nfsvolume": volume.nfsvolume,
        "mountpoint": volume.mountpoint,
        "mode": volume.mode,
        "options": ",".join(volume.options),
        "origin": volume.origin,
    }


def plan(
    wanted: Wanted,
    decisions: Sequence["Decision"],
    addresses: "Outcome",
    found: list[ProblemStatus],
) -> Plan:
    actions: list[Row] = [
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
            {"volume": decision.name, "state": decision.state, "reason": reason(decision)}
            for decision in decisions
            if not decision.action and not is_settled(decision) and decision.state != "invalid"
        ],
    }


def explanation(
    decision: "Decision",
    observed: "Observed",
    entry: VolumeStatus,
    listings: list[Listing],
    warning: Optional[Check],
) -> Explanation:
    candidates = observed.candidates.get(decision.name)
    findings = {q.address: f for q, f in observed.findings.items() if q.name == decision.name}
    listed = {c.address: c.source for c in candidates.found} if candidates else {}
    current = decision.mount.address if decision.mount else None
    action, why = decision.action, words(decision).reason
    if action and decision.state == "mounted" and action.address == current:  # it is staying
        action = None
    rows: list[Row] = []
    for address in dict.fromkeys(filter(None, [current, *listed])):
        finding = findings.get(address)
        verdict = finding.verdict if finding else None
        if action and action.address == address:
            outcome = f"taken: {say(action.why)}"
        elif address == current:
            outcome = "in use" if not action else "in use, and to be left"
        elif verdict in (Verdict.SILENT, Verdict.REFUSED, Verdict.DIFFERENT):
            outcome = "passed over: it does not serve this volume"
        elif finding:
            outcome = f"passed over: {'another comes first' if action else why}"
        else:
            outcome = f"not asked: {why or 'the address in use answers'}"
        rows.append(
            {
                "address": address,
                "source": listed.get(address, "mount table"),
                "verdict": verdict.value if verdict else None,
                "server": finding.answer if finding else None,
                "detail": (finding.detail or None) if finding else None,
                "outcome": outcome,
            }
        )
    notes = [*candidates.notes] if candidates else []
    if decision.mount and (first := decision.mount.first_address) in observed.table.forwards:
        notes.append(f"{first} is forwarded, so it follows the name under [follow.forward]")
    upcoming = (due := decision.action) and f"{due.kind} ({due.address}), at the next pass"
    return {
        "format": FORMAT,
        "volume": entry,
        "wanted": wanted_volume(decision.volume) if decision.volume else None,
        "sources": listings,
        "candidates": rows,
        "notes": notes,
        "warnings": [{"detail": warning.detail, "fix": warning.fix}] if warning else [],
        "next": entry["next"] or upcoming or "nothing: it stays as it is",
    }
