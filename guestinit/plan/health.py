"""The health of an address that mounts use, and the pace at which servers are asked.

Nothing here reads a clock or asks anybody. `volumes/prober.py` does, and keeps the states.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple, Optional

from guestinit.model import LEASE, OVERDUE, Finding, Verdict
from guestinit.runtime.backoff import in_proportion

SILENT_AFTER = 0.7  # seconds without an acknowledgement
DEAD_AFTER = LEASE  # seconds: longer than a server that is starting takes to export again
_SOONEST, _SHARE = 0.3, 1 / 12  # the gap between probes of a silent server, by its silence
_MOST_A_SECOND = 15  # probes of silent servers, which must leave time to prove their successors


class State(Enum):
    UNKNOWN = auto()
    HEALTHY = auto()
    SUSPECT = auto()  # it has missed a call of the kernel's, and no probe has told why
    DOWN = auto()
    WRONG_SERVER = auto()  # the last to answer there did not have the volume, or had an older copy


class Event(Enum):
    MISSED_CALL = auto()
    ANSWER = auto()
    WRONG_ANSWER = auto()
    SILENCE = auto()


# An event that is not listed changes nothing. One that is listed begins its state anew.
TRANSITIONS = {
    (State.UNKNOWN, Event.MISSED_CALL): State.SUSPECT,
    (State.UNKNOWN, Event.ANSWER): State.HEALTHY,
    (State.UNKNOWN, Event.WRONG_ANSWER): State.WRONG_SERVER,
    (State.UNKNOWN, Event.SILENCE): State.DOWN,
    (State.HEALTHY, Event.MISSED_CALL): State.SUSPECT,
    (State.HEALTHY, Event.WRONG_ANSWER): State.WRONG_SERVER,
    (State.HEALTHY, Event.SILENCE): State.DOWN,
    (State.SUSPECT, Event.ANSWER): State.HEALTHY,
    (State.SUSPECT, Event.WRONG_ANSWER): State.WRONG_SERVER,
    (State.SUSPECT, Event.SILENCE): State.DOWN,
    (State.DOWN, Event.ANSWER): State.HEALTHY,
    (State.DOWN, Event.WRONG_ANSWER): State.WRONG_SERVER,
    (State.DOWN, Event.SILENCE): State.DOWN,  # for one more of its mounts
    (State.WRONG_SERVER, Event.MISSED_CALL): State.SUSPECT,  # of a mount that it does serve
    (State.WRONG_SERVER, Event.ANSWER): State.HEALTHY,
    (State.WRONG_SERVER, Event.SILENCE): State.DOWN,
}


class Health(NamedTuple):
    state: State = State.UNKNOWN
    since: float = 0

    def after(self, event: Event, at: float) -> "Health":
        """A probe's event is `at` its start, so an answer from before a doubt settles nothing."""
        is_outdated = self.state is State.SUSPECT and at < self.since and event is not Event.SILENCE
        state = TRANSITIONS.get((self.state, event))
        return self if state is None or is_outdated else Health(state, at)

    @property
    def is_fenced(self) -> bool:
        return self.state in (State.DOWN, State.WRONG_SERVER)

    @property
    def is_away(self) -> bool:
        return self.state in (State.SUSPECT, State.DOWN)

    def timeout(self, failing_for: float, has_connected: bool) -> float:
        """For a probe. It grows as a fault lasts, for the sake of a long or lossy path."""
        # Once its round trip is known, a short one loses nothing, and finds it sooner.
        if self.state is State.DOWN and has_connected:
            return in_proportion(failing_for, _SOONEST, 3, _SHARE)
        waited = OVERDUE if self.state is State.SUSPECT else 0  # by the mount's own connection
        return in_proportion(failing_for, SILENT_AFTER, 3, 1 / 2) - waited


def heard(findings: Iterable[Finding]) -> Event:
    """What an address has said of its mounts. One that is known there vouches for the server, even
    if other exports have gone. An older copy would take writes, whatever the others say."""
    answers = [finding for finding in findings if finding.verdict is not Verdict.SILENT]
    if any(answer.verdict is Verdict.BEHIND for answer in answers):
        return Event.WRONG_ANSWER
    if any(answer.verdict.is_acceptable or not answer.is_checked for answer in answers):
        return Event.ANSWER
    return Event.WRONG_ANSWER if answers else Event.SILENCE


class Inquiry(NamedTuple):
    """When one question is asked. Each has its own, since a server may lose just one export."""

    asked: Optional[float] = None  # when the last answered attempt began
    fault_began: Optional[float] = None
    next_at: Optional[float] = None  # none while it is out, unless it is hurried meanwhile
    is_owed: bool = True  # at once, and no other question can stand in for it
    is_out: bool = False
    connection: int = 0  # the count of the server's connections when it was last proven
    alike_since: float = 0  # when the answers last changed

    @property
    def due(self) -> Optional[float]:
        return 0 if self.is_owed else self.next_at

    @property
    def is_well(self) -> bool:
        return self.fault_began is None

    def failing_for(self, now: float) -> float:
        return 0 if self.fault_began is None else now - self.fault_began

    def noting(self, before: Optional[Finding], finding: Finding, asked: float) -> "Inquiry":
        was, now = (
            before and (before.verdict, before.lacks_root),
            (finding.verdict, finding.lacks_root),
        )
        return self if was == now else self._replace(alike_since=asked)

    def has_lasted(self, asked: float) -> bool:
        """Whether it has had one and the same fault for so long."""
        return not self.is_well and asked - self.alike_since > DEAD_AFTER

    def owed(self) -> "Inquiry":
        return self._replace(is_owed=True)

    def by(self, at: float) -> "Inquiry":
        return self._replace(next_at=at if self.next_at is None else min(self.next_at, at))

    def spaced(self, seconds: float) -> "Inquiry":
        """Due that long after its last attempt, at the latest."""
        return self.owed() if self.asked is None else self.by(self.asked + seconds)

    def sent(self) -> "Inquiry":
        return self._replace(next_at=None, is_owed=False, is_out=True)

    def rested(self, connection: int, routine: float) -> "Inquiry":
        """Another stood in for it, which will do only on the connection that it was proven on."""
        back = self._replace(is_out=False)
        return back.by(routine) if connection == self.connection else back.owed()

    def answered(
        self, verdict: Verdict, asked: float, now: float, routine: Optional[float], servers: int
    ) -> "Inquiry":
        """`routine` is the next turn of a mount's own server. Another is proven every 2 s."""
        if verdict.is_acceptable:
            well = self._replace(asked=asked, fault_began=None, is_out=False)
            return well.by(routine or now + 2)
        failing = self._replace(asked=asked, fault_began=self.fault_began or asked, is_out=False)
        lasted = failing.failing_for(now)
        if verdict is Verdict.SILENT:
            least = max(_SOONEST, servers / _MOST_A_SECOND)
            return failing.by(asked + in_proportion(lasted, least, 5, _SHARE))
        return failing.by(now + in_proportion(lasted, 1, 15))
