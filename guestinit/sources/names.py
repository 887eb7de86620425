"""The names that volumes are found by: each looked up when it is due, and remembered."""

import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Optional

from guestinit.budget import Purpose
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.jobs import Jobs
from guestinit.model import Candidate, Candidates, Machine
from guestinit.schedule import DNS_LIMIT, DNS_PACE, Attempt, Schedule
from guestinit.sources.ledger import Ledger
from guestinit.sources.lookups import Lookup, Lookups
from guestinit.sources.resolver import Resolved, Resolver

log = logging.getLogger(__name__)

MOST_AT_ONCE = 16
LEDGER_PATIENCE = 0.02  # the main loop waits this long


@dataclass
class _Name:
    schedule: Schedule
    lookup: Optional[Lookup]
    settled: bool  # its lookup is as good as can be had for now
    trouble: Optional[float] = None


class Names:
    def __init__(self, config: Config, machine: Machine, jobs: Jobs, first: Purpose) -> None:
        self.fetches = 0
        self.errors = 0
        self._first = first  # what a name's first lookup is charged to
        self._jobs = jobs
        self._resolver = Resolver(config.dns)
        self._ledger = Ledger("dns", DNS_LIMIT, config, machine, durable=False)
        self._lookups = Lookups(config, machine)
        self._random = Random()
        self._names: dict[str, _Name] = {}
        self._running: set[str] = set()
        self._demanded = False

    def poll(self, names: Mapping[str, Optional[float]], complete: bool) -> bool:
        """`names` gives each wanted name the start of its trouble. True if one was put off."""
        now = time.monotonic()
        self._names = {name: self._names.get(name) or self._new(name, now) for name in names}
        due: dict[Purpose, list[str]] = {}
        room = MOST_AT_ONCE - len(self._running)
        # Trouble goes first, so that a thousand routine lookups cannot delay a move.
        for name in sorted(names, key=lambda name: names[name] is None):
            state = self._names[name]
            state.trouble = names[name]
            if room and name not in self._running:
                purpose = state.schedule.due(now, state.trouble)
                if purpose:
                    due.setdefault(purpose, []).append(name)
                    room -= 1
        refused = [not self._start(batch, purpose, now) for purpose, batch in due.items()]
        if not self._running:
            self._lookups.save(names if complete else None)
        return any(refused)

    def demand(self) -> None:
        """Of the names that are wanted now. See `expect_demand` for those that are not yet."""
        for state in self._names.values():
            state.schedule.ask(Purpose.COMMAND, time.monotonic())

    def expect_demand(self, expected: bool) -> None:
        """While set, a newly wanted name is looked up even if its TTL has not ended."""
        self._demanded = expected

    def retry_failed(self) -> None:
        for state in self._names.values():
            last = state.schedule.last
            if last and last.failures:
                soon = max(time.monotonic(), last.ended + DNS_PACE.shortest)
                state.schedule.ask(Purpose.RECOVERY, soon)

    def busy(self) -> bool:
        now = time.monotonic()
        return bool(self._running) or any(each.schedule.asked(now) for each in self._names.values())

    def next_due(self) -> float:
        if len(self._running) >= MOST_AT_ONCE:
            return math.inf
        idle = (state for name, state in self._names.items() if name not in self._running)
        return min((state.schedule.next(state.trouble) for state in idle), default=math.inf)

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

    def _lookup(self, name: str) -> Optional[Lookup]:
        return self._names[name].lookup if name in self._names else self._lookups.last(name)

    def _new(self, name: str, now: float) -> _Name:
        schedule = Schedule(DNS_PACE, self._random)
        fresh = self._lookups.fresh(name)
        if fresh and fresh.attempt:
            schedule.attempted(fresh.attempt)
        if self._demanded or not fresh:
            schedule.ask(Purpose.COMMAND if self._demanded else self._first, now)
        return _Name(schedule, self._lookups.last(name), settled=fresh is not None)

    def _start(self, batch: list[str], purpose: Purpose, now: float) -> bool:
        wait = self._ledger.draw(purpose, len(batch) / len(self._names), LEDGER_PATIENCE)
        for name in batch:
            state = self._names[name]
            if wait:
                state.schedule.refused(purpose, now, wait)
                state.settled |= wait > 1
                continue
            self.fetches += 1
            self._running.add(name)
            earlier = state.lookup.addresses if state.lookup else ()
            work = partial(self._resolver.resolve, name, earlier)
            self._jobs.start(("dns", name), work, partial(self._finish, name, purpose, now))
        return not wait

    def _finish(self, name: str, purpose: Purpose, started: float, job: "Future[Resolved]") -> None:
        self._running.discard(name)
        state, now = self._names.get(name), time.monotonic()
        if state is None:
            return
        before = state.lookup or Lookup()
        try:
            resolved = job.result()
        except Exception as error:
            self.errors += 1
            failures = state.schedule.last.failures + 1 if state.schedule.last else 1
            attempt = Attempt(purpose, started, now, failures)
            cause = error if isinstance(error, GuestinitError) else f"unexpected {error!r}"
            message = f"cannot look up {name.rstrip('.')}: {cause}"
            state.lookup = Lookup(before.addresses, before.source, attempt, message)
            if not before.error:
                log.warning("%s", message)
        else:
            attempt = Attempt(purpose, started, now, ttl=resolved.ttl)
            state.lookup = Lookup(resolved.addresses, resolved.source, attempt)
            if before.error:
                log.info("DNS answers for %s again", name.rstrip("."))
        state.settled = True
        state.schedule.attempted(attempt)
        self._lookups.add(name, state.lookup)
