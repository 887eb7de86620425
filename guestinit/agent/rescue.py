"""`guestinit move`: for as long as it runs, the mounts at one address are followed to another."""

import time
from collections.abc import Sequence
from typing import Optional, TypedDict

from guestinit.agent.loop import Agent
from guestinit.errors import GuestinitError, HungError
from guestinit.model import FOLLOWED, Finding, Mount, Rescue, Verdict, Why
from guestinit.plan import Decision
from guestinit.plan.causes import fault, says, why
from guestinit.status.documents import FORMAT
from guestinit.status.sentences import unmoved, words

_PATIENCE = 2  # seconds for a new address to answer
_RECOVERY = 1.5  # seconds in which the kernel reclaims its locks, or says that it cannot
_HELD_BY_OTHERS = ("cannot-move", "shared-connection")


class MountOutcome(TypedDict):
    mountpoint: Optional[str]
    export: Optional[str]
    outcome: str  # "moved", "there" or "left"
    address: str
    cause: Optional[str]
    reason: Optional[str]
    next: Optional[str]
    redirected_from: Optional[str]
    origin: Optional[str]  # of a volume's entry
    stranded_locks: bool
    lost_locks: Optional[str]


class Outcome(TypedDict):
    format: int
    old: str
    new: list[str]
    ok: bool
    cause: Optional[str]
    reason: Optional[str]
    next: Optional[str]
    mounts: list[MountOutcome]
    fstab: list[int]  # the command adds these two
    todo: list[str]


def refusal(old: str, new: Sequence[str], obstacle: Why) -> Outcome:
    cause, reason, step = unmoved(obstacle)
    return {**_summary(old, new, []), "ok": False, "cause": cause, "reason": reason, "next": step}


class Rescuer:
    def __init__(self, agent: Agent, old: str, new: Sequence[str], is_same_disk: bool) -> None:
        if old in agent.rescues:
            raise GuestinitError(f"another command is moving the mounts at {old}")
        self._agent, self._old = agent, old
        self._rescue = Rescue(tuple(new), is_same_disk)
        self._origins: dict[str, str] = {}  # of the volumes among them, by mountpoint
        self._since: Optional[float] = None
        self._recovered_at: Optional[float] = None
        self._has_looked_again = False
        agent.ask_for_rescue(old, self._rescue)

    def is_finished(self) -> bool:
        agent = self._agent
        if not agent.is_current():
            return False
        if self._since is None:
            self._begin()
            return not self._rescue.devices
        if self._has_landed():
            return True
        decisions = self._decisions().values()
        if any(self._is_under_way(decision) for decision in decisions):
            return False
        findings = (self._finding(d.mount) for d in decisions if d.mount)
        is_silent = any(finding and finding[1].verdict is Verdict.SILENT for finding in findings)
        if is_silent and time.monotonic() < self._since + _PATIENCE:
            return False
        if agent.is_working() or not agent.prober.is_answered(self._since):
            return False
        moved = (d for d in decisions if d.mount and d.mount.address != self._old)
        return self._has_recovered() if any(d.locks.awaited for d in moved) else True

    def end(self) -> None:
        self._agent.ask_for_rescue(self._old, None)

    def outcome(self) -> Outcome:
        table, new = self._agent.observed.table.nfs, self._rescue.addresses
        mounts = [m for m in table if m.address in (self._old, *new)]
        mounts = [m for m in mounts if m.device in self._rescue.devices] or mounts
        if not mounts:
            in_use = ", ".join(sorted({mount.address for mount in table}))
            topic = "wrong old address" if in_use else "no mounts"
            return refusal(self._old, new, why(topic, address=self._old, in_use=in_use))
        decisions = self._decisions()
        return _summary(self._old, new, [self._of(m, decisions.get(m.mountpoint)) for m in mounts])

    def _begin(self) -> None:
        """With those whose move an earlier command has left half made."""
        agent, new = self._agent, self._rescue.addresses
        devices = frozenset(
            mount.device
            for mount in agent.observed.table.nfs
            if mount.address == self._old or (mount.address in new and not mount.route.is_whole)
        )
        listed = (volume for volume in agent.wanted.volumes if volume.origin != FOLLOWED)
        self._origins = {volume.mountpoint: volume.origin for volume in listed}
        self._rescue, self._since = self._rescue._replace(devices=devices), time.monotonic()
        agent.ask_for_rescue(self._old, self._rescue)
        agent.prober.hurry()
        agent.dispatcher.retry_now()

    def _has_landed(self) -> bool:
        """Each move has ended with I/O getting through, and no lock is in need of the agent."""
        table, ours = self._agent.observed.table, self._rescue.devices
        has_locks = ours & {*table.locked, *table.stranded, *table.recovering, *table.lost_locks}
        mounts = (mount for mount in table.nfs if mount.device in ours)
        are_there = all(m.address != self._old and m.route.is_whole for m in mounts)
        return are_there and not (has_locks or self._agent.dispatcher.running)

    def _has_recovered(self) -> bool:
        """Gives the kernel a moment, and then has its locks looked at once more."""
        if self._has_looked_again:
            return True
        self._recovered_at = self._recovered_at or time.monotonic() + _RECOVERY
        if time.monotonic() >= self._recovered_at:
            self._has_looked_again = True
            self._agent.look_again()
        return False

    def _decisions(self) -> dict[str, Decision]:
        ours = self._rescue.devices
        shown = self._agent.decisions()
        return {d.mountpoint: d for d in shown if d.mount and d.mount.device in ours}

    def _is_under_way(self, decision: Decision) -> bool:
        """A server in its grace period holds up I/O, and so the end of a move."""
        if not (decision.action and decision.action.kind == "move"):
            return False
        failure = self._agent.dispatcher.failure(decision)
        return not failure or failure.is_early or isinstance(failure.error, HungError)

    def _finding(self, mount: Mount) -> Optional[tuple[str, Finding]]:
        """Against the new addresses, unless one will do. One that answers says most."""
        found = [
            (question.address, finding)
            for question, finding in self._agent.prober.findings.items()
            if question.rescue and question.mount and question.mount.device == mount.device
        ]
        if any(finding.verdict is Verdict.SAME for _, finding in found):
            return None
        return min(found, key=lambda each: each[1].verdict is Verdict.SILENT, default=None)

    def _of(self, mount: Mount, decision: Optional[Decision]) -> MountOutcome:
        cause = reason = step = None
        outcome = "moved" if mount.device in self._rescue.devices else "there"
        if mount.address == self._old or not mount.route.is_whole:
            outcome, (cause, reason, step) = "left", unmoved(self._obstacle(mount, decision))
        return {
            "mountpoint": mount.mountpoint or None,
            "export": mount.export or None,
            "outcome": outcome,
            "address": mount.address,
            "cause": cause,
            "reason": reason,
            "next": step,
            "redirected_from": mount.route.via if mount.is_redirected else None,
            "origin": self._origins.get(mount.mountpoint),
            "stranded_locks": bool(decision and decision.locks.stranded),
            "lost_locks": decision.locks.lost if decision else None,
        }

    def _obstacle(self, mount: Mount, decision: Optional[Decision]) -> Why:
        if found := self._finding(mount):
            return why("turned down", fault=fault(found[1]), said=says(*found))
        if decision and decision.unprotected:
            return why("beyond rescue", obstacle=decision.unprotected)
        if not mount.group:
            return why("immovable", obstacle=mount.options.obstacle or why("only remounting"))
        if not (decision and (said := words(decision)).cause):
            return why("unseen")
        reason = said.reason or decision.state
        return why("held up", fault=said.cause, said=reason, way=said.step or "")


def _summary(old: str, new: Sequence[str], mounts: list[MountOutcome]) -> Outcome:
    left = [mount for mount in mounts if mount["cause"]]
    first = min(left, key=lambda mount: mount["cause"] in _HELD_BY_OTHERS, default=None)
    return {
        "format": FORMAT,
        "old": old,
        "new": [*new],
        "ok": not left,
        "cause": first["cause"] if first else None,
        "reason": first["reason"] if first else None,
        "next": first["next"] if first else None,
        "mounts": mounts,
        "fstab": [],
        "todo": [],
    }
