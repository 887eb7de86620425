"""Turns the way that volumes stand into events, and times the moves that have not been made."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Optional

from guestinit.model import RESCUED
from guestinit.plan import Decision
from guestinit.runtime.store import Store
from guestinit.status import documents
from guestinit.status.documents import OVERDUE_AFTER, VolumeStatus
from guestinit.status.events import Events, timestamp
from guestinit.status.sentences import say, words

_FILE = "pending.json"


class _Announcement(NamedTuple):
    address: str
    since: str
    began: float  # when the mount was first seen to lag, whichever address was announced then


class _Stored(NamedTuple):
    announced: dict[str, _Announcement]


class Journal:
    def __init__(self, store: Store, events: Events) -> None:
        self._store = store
        self._events = events
        self._announced = (store.read(_FILE, _Stored) or _Stored({})).announced
        self._told: set[tuple[str, str, str]] = set()
        self._looked = time.monotonic()

    def follow(self, decisions: Sequence[Decision], fenced: Collection[str]) -> None:
        self._looked = time.monotonic()
        before, self._announced = self._announced, {}
        told, self._told = self._told, set()
        for decision in decisions:
            self._follow_announcement(decision, before.get(decision.name))
            for kind, address, why in self._conditions(decision, fenced):
                self._told.add(key := (decision.name, kind, why if kind == "lost" else address))
                if key not in told:
                    self._events.add(kind, decision.name, why, address=address or None)
            # While it is being asked again, or acted on, nothing new is known.
            if decision.trouble is None or decision.state == "moving":
                self._told |= {key for key in told if key[0] == decision.name}
        self._store.write(_FILE, _Stored(self._announced))

    def waited(self, name: str) -> Optional[float]:
        announcement = self._announced.get(name)
        return time.monotonic() - announcement.began if announcement else None

    def next_due(self) -> float:
        """When the next move becomes overdue."""
        times = (each.began + OVERDUE_AFTER for each in self._announced.values())
        return min((due for due in times if due > self._looked), default=math.inf)

    def status_of(self, decision: Decision, moves: int = 0, stalled: float = 0) -> VolumeStatus:
        announcement = self._announced.get(decision.name)
        since = announcement.since if announcement else None
        return documents.volume_status(decision, moves, stalled, since, self._is_overdue(decision))

    def _is_overdue(self, decision: Decision) -> bool:
        announcement = self._announced.get(decision.name) if decision.pending else None
        return bool(announcement and time.monotonic() >= announcement.began + OVERDUE_AFTER)

    def _follow_announcement(self, decision: Decision, old: Optional[_Announcement]) -> None:
        name, mount = decision.name, decision.mount
        if pending := decision.pending:
            old = old or _Announcement("", timestamp(), time.monotonic())
            self._announced[name] = old._replace(address=pending.address)
            if pending.address != old.address:
                why = f"{pending.address} is to replace {mount and mount.address}"
                self._events.add("announced", name, why, address=pending.address)
        elif old and decision.trouble is None:  # as when the daemon has just started
            self._announced[name] = old
        elif old and mount and mount.address != old.address:
            why = f"it is no longer to move to {old.address}, and stays at {mount.address}"
            self._events.add("withdrawn", name, why, address=old.address)

    def _conditions(
        self, decision: Decision, fenced: Collection[str]
    ) -> Iterator[tuple[str, str, str]]:
        """Each kind of event that stands, with its address and why."""
        here, said = decision.mount.address if decision.mount else "", words(decision)
        why = said.reason or ""
        if decision.is_followed and decision.origin != RESCUED:
            is_detached = decision.mount and decision.mount.is_detached
            how = "was unmounted while in use" if is_detached else "was mounted by somebody else"
            yield "followed", "", f"{decision.mountpoint} {how}"
        if decision.unprotected:
            yield "unprotected", "", say(decision.unprotected)
        if decision.state == "unreachable" or (decision.state == "waiting" and decision.trouble):
            yield "unreachable", here, why
        if decision.pending and decision.pending.is_refused:
            yield "refused", decision.pending.address, why
        if decision.state in ("blocked", "stale"):
            yield decision.state, here, why
        if (mount := decision.mount) and mount.is_relayed:
            ends = "until it is idle, or its hooks have stopped its users"
            yield "relayed", mount.first_address, f"from {mount.first_address}, {ends}"
        if here in fenced:
            yield "fenced", here, f"the kernel is kept from {here} until it is proven again"
        if decision.locks.stranded and said.step:
            yield "stranded", here, why
        if decision.locks.lost:
            yield "lost", here, decision.locks.lost
        if decision.pending and self._is_overdue(decision):
            address = decision.pending.address
            yield "overdue", address, f"it is not at {address} after {OVERDUE_AFTER} s: {why}"
