"""Starts the plan's actions, one per mountpoint, and backs off from those that fail."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Optional

from guestinit.errors import BusyError, HungError, LockedError
from guestinit.plan import Action, Decision
from guestinit.plan.actions import MOUNTING, Mount, Move, Start
from guestinit.plan.move import Event, Stage, after
from guestinit.runtime.backoff import doubling
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes.apply import DisruptedError, Done, Performer

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 64
_FORGET = 300  # seconds after which a failure that was never retried is dropped
_BACKOFF: dict[type, tuple[float, float]] = {
    DisruptedError: (240, 3600),
    BusyError: (1, 5),
    LockedError: (1, 15),
}

_Batch = list[tuple[Decision, Action]]


class Failure(NamedTuple):
    attempt: object
    error: BaseException
    streak: int
    retry_at: float
    is_shared: bool  # with the rest of its batch, any of which may be the cause

    def __str__(self) -> str:
        return cause(self.error)

    @property
    def was_in_use(self) -> bool:
        return isinstance(self.error, (BusyError, HungError))

    @property
    def is_early(self) -> bool:
        """A server in its grace period may well hold up a move's first tries."""
        return self.streak <= 3


def _attempt(decision: Decision, action: Action) -> object:
    """A failure holds back only the very same thing."""
    is_asked = isinstance(action, MOUNTING) and action.asked
    is_planned = action.kind == "move" and action.planned
    offer = action.finding.offer if action.kind == "mount" else None
    return action.kind, action.address, is_asked, is_planned, offer, decision.volume


def _addresses(action: Action) -> set[str]:
    if action.kind == "move":
        return {action.address, *(mount.address for mount in action.mounts)}
    if isinstance(action, (Mount, Start)):
        return {action.address}
    return {action.address, action.mount.address}


def _clash(one: Action, other: Action) -> bool:
    """A move takes every transport at an address, so nothing else may be making one there."""
    kinds = {one.kind, other.kind}
    if "move" not in kinds or "start" in kinds:
        return False
    return bool(_addresses(one) & _addresses(other))


def _log_early_failure(decision: Decision, action: Action, failure: Failure) -> None:
    """Later ones, other actions' and a wait for a lock have a next step, and are logged for it."""
    is_live_move = action.kind == "move" and action.mounts[0].group
    if is_live_move and failure.is_early and not isinstance(failure.error, LockedError):
        message = "%s: the move to %s has failed, and is tried again: %s"
        log.warning(message, decision.name, action.address, failure)


class Dispatcher:
    def __init__(
        self,
        performer: Performer,
        jobs: Jobs,
        ended: Callable[[Decision, Action, Optional[Done]], None],
    ) -> None:
        self.running: dict[str, Decision] = {}  # by mountpoint
        self._performer = performer
        self._jobs = jobs
        self._ended = ended
        self._failures: dict[str, Failure] = {}
        self._next_due = math.inf

    def start(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Returns those that it has started. Moves that are ready together share one job."""
        moves: dict[bool, _Batch] = {False: [], True: []}  # an outage must not wait for a hold
        batches = [*moves.values()]
        now, self._next_due = time.monotonic(), math.inf
        self._failures = {p: f for p, f in self._failures.items() if now < f.retry_at + _FORGET}
        for decision in decisions:
            path, action = decision.mountpoint, decision.action
            if action is None or path in self.running or path in self._jobs.running("mountpoint"):
                continue
            if len(self.running) >= _MOST_AT_ONCE:
                break
            failure = self.failure(decision)
            if failure and now < failure.retry_at:
                self._next_due = min(self._next_due, failure.retry_at)
            elif not any(d.action and _clash(action, d.action) for d in self.running.values()):
                self.running[path] = decision
                if action.kind == "move" and not failure:  # one that failed gets its own error
                    moves[action.planned].append((decision, action))
                else:
                    batches.append([(decision, action)])
        for batch in filter(None, batches):
            (first, _), actions = batch[0], [action for _, action in batch]
            work = partial(self._performer.perform, actions, first.volume)
            self._jobs.start("action", first.mountpoint, work, partial(self._finish, batch))
        return [decision for batch in batches for decision, _ in batch]

    def next_due(self) -> float:
        return self._next_due

    def moves(self) -> list[Move]:
        return [d.action for d in self.running.values() if isinstance(d.action, Move)]

    def stage(self, decision: Decision) -> Stage:
        has_failed = decision.mountpoint in self._failures
        return after(decision.stage, Event.FAILURE) if has_failed else decision.stage

    def retry_now(self) -> None:
        self._failures = {
            p: f._replace(retry_at=time.monotonic()) for p, f in self._failures.items()
        }

    def failure_of(self, mountpoint: str) -> Optional[str]:
        failure = self._failures.get(mountpoint)
        return str(failure) if failure else None

    def was_in_use(self, mountpoint: str) -> bool:
        failure = self._failures.get(mountpoint)
        return bool(failure and failure.was_in_use)

    def failure(self, decision: Decision) -> Optional[Failure]:
        """Of the very action that it asks for."""
        failure = self._failures.get(decision.mountpoint)
        if failure and decision.action and failure.attempt == _attempt(decision, decision.action):
            return failure
        return None

    def _finish(self, batch: _Batch, outcome: "Future[Done]") -> None:
        for decision, action in batch:
            path, earlier = decision.mountpoint, self.failure(decision)
            del self.running[path]
            self._failures.pop(path, None)
            if error := outcome.exception():
                count = earlier.streak + 1 if earlier else 1
                first, most = _BACKOFF.get(type(error), (1, 60))
                retry_at = time.monotonic() + doubling(count, first, most) * (len(batch) == 1)
                attempt = _attempt(decision, action)
                self._failures[path] = Failure(attempt, error, count, retry_at, len(batch) > 1)
                _log_early_failure(decision, action, self._failures[path])
            self._ended(decision, action, None if error else outcome.result())
