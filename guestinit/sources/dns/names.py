"""The names that volumes are found by: each looked up when it is due, and remembered."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Callable, NamedTuple, Optional

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Candidate, Candidates, Machine
from guestinit.runtime.jobs import Jobs
from guestinit.sources.budget import Purpose
from guestinit.sources.dns.lookups import Lookup, Lookups
from guestinit.sources.dns.resolver import Outcome, Resolver
from guestinit.sources.ledger import Ledger
from guestinit.sources.schedule import DNS_LIMIT, DNS_PACE, JITTER, Attempt, Schedule

MOST_AT_ONCE = 16
UNHURRIED = 16  # names that share a thread when nobody waits for them
NEARLY_DUE = DNS_PACE.shortest * (1 + JITTER)
LEDGER_TIMEOUT = 0.02  # the main loop waits this long


@dataclass
class _Name:
    schedule: Schedule
    lookup: Optional[Lookup]
    settled: bool  # its lookup is as good as can be had for now
    trouble: Optional[float] = None


class _Round(NamedTuple):
    purpose: Purpose
    started: float
    draw: float


class Names:
    def __init__(
        self, config: Config, machine: Machine, wake: Callable[[], None], first: Purpose
    ) -> None:
        self.fetches = 0
        self.errors = 0
        self._first = first  # what a name's first lookup is charged to
        self._jobs = Jobs(wake)
        self._resolver = Resolver(config.dns)
        self._ledger = Ledger("dns", DNS_LIMIT, config, machine, durable=False)
        self._ledger.is_commands = first is Purpose.COMMAND
        self._lookups = Lookups(config, machine)
        self._random = Random()
        self._names: dict[str, _Name] = {}
        self._running: set[str] = set()
        self._demanded = False
        self._wanted: Mapping[str, Optional[float]] = {}
        self._next_due = math.inf
        self._changed = False

    def poll(self, names: Mapping[str, Optional[float]], complete: bool) -> bool:
        """`names` gives each wanted name the start of its trouble.

        True if `candidates` or `error` has changed.
        """
        if self._jobs.collect() or names != self._wanted or time.monotonic() >= self._next_due:
            self._wanted = names
            self._look(names)
            if not self._running:
                self._lookups.save(names if complete else None)
        changed, self._changed = self._changed, False
        return changed

    def demand(self) -> None:
        """Of the names that are wanted now. See `expect_demand` for those that are not yet."""
        for state in self._names.values():
            state.schedule.ask(Purpose.COMMAND, time.monotonic())
            self._next_due = 0

    def expect_demand(self, expected: bool) -> None:
        """While set, a newly wanted name is looked up even if its TTL has not ended."""
        self._demanded = expected

    def retry_failed(self) -> None:
        for state in self._names.values():
            last = state.schedule.last
            if last and last.failures:
                soon = max(time.monotonic(), last.ended + DNS_PACE.shortest)
                state.schedule.ask(Purpose.RECOVERY, soon)
                self._next_due = min(self._next_due, soon)

    def busy(self) -> bool:
        now = time.monotonic()
        return bool(self._running) or any(each.schedule.asked(now) for each in self._names.values())

    def next_due(self) -> float:
        return math.inf if len(self._jobs) >= MOST_AT_ONCE else self._next_due

    def error(self, name: str) -> Optional[str]:
        lookup = self._lookup(name)
        return lookup.error if lookup else None

    def candidates(self, name: str, source: Optional[str] = None) -> Candidates:
        lookup = self._lookup(name)
        pending = name in self._names and not self._names[name].settled
        if lookup is None or (pending and lookup.attempt is None):
            # An earlier boot's address may be a stranger's by now: it is the last resort.
            return Candidates(pending=pending)
        live = lookup.attempt is not None and not lookup.error
        found = tuple(Candidate(each, source or lookup.source, live) for each in lookup.addresses)
        note = lookup.error or (None if found else f"DNS has no address for {name.rstrip('.')}")
        return Candidates(found, pending, (note,) if note else ())

    def _look(self, names: Mapping[str, Optional[float]]) -> None:
        now = time.monotonic()
        self._names = {name: self._names.get(name) or self._new(name, now) for name in names}
        due: dict[Purpose, list[str]] = {}
        for name, state in self._names.items():
            state.trouble = names[name]
            purpose = name not in self._running and state.schedule.due(now, state.trouble)
            if purpose:
                due.setdefault(purpose, []).append(name)
        self._take_along(due, now)
        # Trouble goes first, so that a thousand routine lookups cannot delay a move.
        for purpose in sorted(due, key=lambda purpose: purpose is not Purpose.RECOVERY):
            self._start(due[purpose], purpose, now)
        idle = (state for name, state in self._names.items() if name not in self._running)
        self._next_due = min((each.schedule.next(each.trouble) for each in idle), default=math.inf)

    def _take_along(self, due: dict[Purpose, list[str]], now: float) -> None:
        """Names that are nearly due join a round, so that the daemon wakes once for them all, and
        volumes that moved together are found together."""
        # Not a first look in trouble, or names that fail one by one would each take all along.
        lasts = (self._names[name].schedule.last for name in due.get(Purpose.RECOVERY, ()))
        is_repeat = any(last and last.purpose is Purpose.RECOVERY for last in lasts)
        taken = self._running.union(*due.values())
        for name in [name for name in self._names if name not in taken] if due else ():
            state = self._names[name]
            if state.trouble is None:
                if Purpose.ROUTINE in due and self._has_expired(name):
                    due[Purpose.ROUTINE].append(name)
            elif is_repeat and state.schedule.next(state.trouble) <= now + NEARLY_DUE:
                due[Purpose.RECOVERY].append(name)

    def _lookup(self, name: str) -> Optional[Lookup]:
        return self._names[name].lookup if name in self._names else self._lookups.last(name)

    def _has_expired(self, name: str) -> bool:
        last = self._names[name].schedule.last
        return bool(last and not last.failures and not self._lookups.fresh(name))

    def _new(self, name: str, now: float) -> _Name:
        schedule = Schedule(DNS_PACE, self._random)
        fresh = self._lookups.fresh(name)
        if fresh and fresh.attempt:
            schedule.attempted(fresh.attempt)
        if self._demanded or not fresh:
            schedule.ask(Purpose.COMMAND if self._demanded else self._first, now)
        return _Name(schedule, self._lookups.last(name), settled=fresh is not None)

    def _start(self, due: list[str], purpose: Purpose, now: float) -> None:
        """Many names go in batches, because every job wakes the main loop."""
        size = max(
            math.ceil(len(due) / MOST_AT_ONCE), UNHURRIED if purpose is Purpose.ROUTINE else 1
        )
        due = due[: size * (MOST_AT_ONCE - len(self._jobs))]
        if not due:
            return
        wait = self._ledger.draw(purpose, len(due) / len(self._names), LEDGER_TIMEOUT)
        if wait:
            for state in (self._names[name] for name in due):
                state.schedule.refused(purpose, now, wait)
                state.settled |= wait > 1
            self._changed = True
            return
        self._running.update(due)
        round_ = _Round(purpose, now, self._random.random())
        for batch in (due[start : start + size] for start in range(0, len(due), size)):
            earlier = {name: (self._lookup(name) or Lookup()).addresses for name in batch}
            work = partial(self._resolver.resolve_several, earlier)
            self._jobs.start(("dns", batch[0]), work, partial(self._finish, batch, round_))

    def _finish(self, batch: list[str], round_: _Round, job: "Future[dict[str, Outcome]]") -> None:
        self._running.difference_update(batch)
        error = job.exception()
        outcomes = dict.fromkeys(batch, error) if isinstance(error, Exception) else job.result()
        for name, outcome in outcomes.items():
            self.fetches += 1
            if name in self._names:
                before = self.candidates(name)
                self._learn(name, outcome, round_)
                self._changed |= self.candidates(name) != before

    def _learn(self, name: str, outcome: Outcome, round_: _Round) -> None:
        state = self._names[name]
        attempt = Attempt(round_.purpose, round_.started, time.monotonic())
        before = state.lookup or Lookup()
        if isinstance(outcome, Exception):
            self.errors += 1
            last = state.schedule.last
            attempt = attempt._replace(failures=last.failures + 1 if last else 1)
            cause = outcome if isinstance(outcome, GuestinitError) else f"unexpected {outcome!r}"
            message = f"cannot look up {name.rstrip('.')}: {cause}"
            state.lookup = Lookup(before.addresses, before.source, attempt, message)
        else:
            attempt = attempt._replace(ttl=outcome.ttl)
            state.lookup = Lookup(outcome.addresses, outcome.source, attempt)
        state.settled = True
        state.schedule.attempted(attempt, round_.draw)
        self._lookups.add(name, state.lookup)
