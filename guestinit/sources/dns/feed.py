"""The names that volumes are found by. A fetch looks up those that are due."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, Optional, Union

from guestinit.config import Config
from guestinit.model import Candidate, Candidates, Machine
from guestinit.runtime import jobs
from guestinit.runtime.logs import cause
from guestinit.sources.budget import Purpose
from guestinit.sources.dns.confirm import confirm
from guestinit.sources.dns.query import LONGEST_TTL, in_order
from guestinit.sources.dns.resolver import Resolved, Resolver
from guestinit.sources.dns.rotation import History
from guestinit.sources.feed import Feed
from guestinit.sources.record import Lifetime, Record
from guestinit.sources.schedule import DNS_LIMIT, DNS_PACE, MIN_TTL

_MOST_AT_ONCE = 16
_ALONE_FOR = 0.05  # seconds
_STRAGGLE = 0.3  # seconds for which answers wait for the other names' answers
_NEVER = Lifetime(-math.inf, -math.inf)
_CONFIRM_FOR = 5  # seconds of one fetch
_CALM_AFTER = 30  # seconds of an outage, for which its lookups must wait for nothing
_TTL_ROUNDING = 1.5  # seconds
_KEPT_FOR = 600  # seconds, for a name that is not wanted: others' mounts are found late in a start

_Outcome = Union[Resolved, Exception]


class _Value(NamedTuple):
    """What a record holds of a name. As text it is "dns 192.0.2.1 +192.0.2.2"."""

    source: str  # "dns", "hosts" or "resolver"
    latest: tuple[str, ...]  # the addresses of the latest answer
    others: tuple[str, ...]  # that it has lately given, or that only its own servers give

    def __str__(self) -> str:
        return " ".join([self.source, *self.latest, *(f"+{each}" for each in self.others)])


def _value(name: str, record: Record) -> _Value:
    answer, *others = record.values.get(name, "").split(" +")
    source, *latest = answer.split() or [""]
    return _Value(source, tuple(latest), tuple(others))


def _shown(found: Resolved, history: History) -> _Value:
    """A denial hides what the resolver gave before."""
    lately = {a for a, each in history.sightings.items() if found.addresses or each.is_foreign}
    return _Value(found.source, found.addresses, in_order(lately - {*found.addresses}))


def _history(name: str, earlier: Record) -> History:
    """Only a name's value outlives a boot, and shows no more than whether it was rotating."""
    if name in earlier.histories:
        return earlier.histories[name]
    _, latest, others = _value(name, earlier)
    if name in earlier.lifetimes:  # it has been in use in this boot
        return History().heard(latest).heard(others, True, lambda _: False)
    return History().heard(others).heard(latest)._replace(rotates=True) if others else History()


def _is_fresh(found: Resolved, before: tuple[str, ...], history: History, now: float) -> bool:
    """A cache counts its TTL down. libc shows none, and we cut a long one short."""
    if not (found.may_be_cached and history.sightings) or found.addresses != before:
        return True
    if found.newer:  # its own servers know better
        return False
    if found.source != "dns" or found.ttl >= LONGEST_TTL:
        return now >= history.cached_until
    return now + found.ttl > history.cached_until + _TTL_ROUNDING


class DnsFeed(Feed):
    stem, is_strict = "names", False

    def __init__(self, config: Config, machine: Machine, workers: jobs.Jobs) -> None:
        super().__init__("dns", DNS_LIMIT, DNS_PACE, config, machine, workers)
        self.names: Mapping[str, Optional[float]] = {}  # each with the start of its trouble
        self._is_complete = self._is_demanded = False
        self._resolver = Resolver(config.dns)
        self._wanted_since: dict[str, float] = {}
        self._owed: dict[str, float] = {}  # names to be looked up after these times

    def want(self, names: Mapping[str, Optional[float]], complete: bool, purpose: Purpose) -> None:
        """Other names are forgotten only if the list is `complete`."""
        now, new = time.monotonic(), names.keys() - self.names.keys()
        self._wanted_since = {name: self._wanted_since.get(name, now) for name in names}
        known = {*names, *self.record.lifetimes}
        self._owed = {name: at for name, at in self._owed.copy().items() if name in known}
        self.names, self._is_complete = names, complete
        self.trouble = max(filter(None, names.values()), default=None)
        if new and self.unfinished(self.record):
            self.schedule.ask(purpose, now)

    def demand(self) -> None:
        """Past the cache, also for a name that is wanted only once the metadata has been read."""
        self._owed |= dict.fromkeys(self.record.lifetimes, time.monotonic())
        self._resolver.forget()
        self._is_demanded = True
        self.schedule.ask(Purpose.COMMAND, time.monotonic())

    def retry_failed(self) -> None:
        record, last = self.record, self.schedule.last
        if record.faults and last:
            self._owed |= dict.fromkeys(record.faults, time.monotonic())
            self.schedule.ask(Purpose.RECOVERY, last.ended + DNS_PACE.shortest)

    def candidates(
        self, name: str, source: Optional[str] = None, in_outage: bool = False
    ) -> Candidates:
        record = self.record
        pending = self._is_new(name, record) and not self.put_off
        if name not in record.lifetimes and (pending or name not in record.values):
            # An earlier boot's address may be a stranger's by now: it is the last resort.
            return Candidates(pending=pending)
        origin, latest, others = _value(name, record)
        gone = _history(name, record).superseded() if in_outage else ()
        live = name in record.lifetimes and name not in record.faults
        found = tuple(
            Candidate(each, source or origin, live and each not in gone, needs_proof=each in others)
            for each in (*latest, *others)
        )
        lack = None if found else f"DNS has no address for {name.rstrip('.')}"
        note = record.faults.get(name, lack)
        return Candidates(found, pending, (note,) if note else ())

    def unfinished(self, record: Record) -> bool:
        return any(self._is_owed(name, record) for name in self.names)

    def read(self, earlier: Record, purpose: Purpose) -> Record:
        names, due = self.names, self._due(earlier, purpose)
        self.pay(purpose, len(due) / (len(names) or 1))
        asked = time.monotonic()
        is_demanded, self._is_demanded = self._is_demanded, False
        self._owed.update(dict.fromkeys(due, asked))
        values = {n: v for n, v in earlier.values.items() if n in names or not self._is_complete}
        faults = {name: fault for name, fault in earlier.faults.items() if name in names}
        lifetimes = {name: each for name, each in earlier.lifetimes.items() if name in names}
        histories = {
            name: each
            for name, each in earlier.histories.items()
            if name in names or asked < each.cached_until + _KEPT_FOR
        }
        outcomes = self._look_up(due, earlier)
        is_awaited = any(self._is_awaited(name, each, earlier) for name, each in outcomes.items())
        may_ask = partial(self._may_ask, asked if is_awaited else asked + _CONFIRM_FOR)
        for name, found in outcomes.items():
            if isinstance(found, Exception):
                faults[name], ttl = f"cannot look up {name.rstrip('.')}: {cause(found)}", 0.0
            else:
                history, ttl = self._weigh(name, found, earlier, asked, is_demanded, may_ask)
                values[name], histories[name] = str(_shown(found, history)), history
                faults.pop(name, None)
            lifetimes[name] = Lifetime(asked, asked + max(ttl, MIN_TTL))
        record = earlier._replace(
            values=values, faults=faults, lifetimes=lifetimes, histories=histories
        )
        has_failed = outcomes and outcomes.keys() <= faults.keys() and not self.unfinished(record)
        return record._replace(error=faults[min(outcomes)]) if has_failed else record

    def _due(self, earlier: Record, purpose: Purpose) -> list[str]:
        def is_due(name: str, trouble: Optional[float]) -> bool:
            # A name that keeps failing is slow, and must not hold up one that a move waits for.
            if purpose is Purpose.RECOVERY and self.trouble and (trouble or name in earlier.faults):
                return trouble is not None
            return earlier.lifetimes.get(name, _NEVER).expires <= time.monotonic()

        owed = [name for name in self.names if self._is_owed(name, earlier)]
        return owed or [name for name, trouble in self.names.items() if is_due(name, trouble)]

    def _is_awaited(self, name: str, found: _Outcome, earlier: Record) -> bool:
        """Whether it has a new address for a volume in trouble, which confirming would hold up."""
        if isinstance(found, Exception) or not self.names.get(name):
            return False
        return bool({*found.addresses, *(found.newer or ())} - {*_history(name, earlier).sightings})

    def _weigh(
        self,
        name: str,
        found: Resolved,
        earlier: Record,
        asked: float,
        is_demanded: bool,
        may_ask: Callable[[], bool],
    ) -> tuple[History, float]:
        """The name's history with this answer in it, and the seconds until its next lookup."""
        latest, history = found.addresses, _history(name, earlier)
        if found.source == "hosts":  # which shows every address each time
            return History().heard(latest), found.ttl
        if is_fresh := _is_fresh(found, _value(name, earlier).latest, history, asked):
            history = history.heard(latest)._replace(cached_until=asked + found.ttl)
        if found.newer:
            history = history.heard_in_an_outage(found.newer)
        history = history.without_the_withdrawn(latest)
        if not latest:
            return history, found.ttl
        sought, samples = (
            history.overdue(latest, is_demanded),
            partial(self._resolver.samples, found),
        )
        history, is_cut_short = confirm(history, latest, sought, samples, may_ask)
        is_unsure = history.overdue(latest) and (is_cut_short or is_fresh)
        return history, 0 if is_unsure else found.ttl

    def _may_ask(self, deadline: float) -> bool:
        """Pays for one more query, which is half a lookup, from what recovery does not need."""
        now, cost = time.monotonic(), 0.5 / (len(self.names) or 1)
        is_calm = self.trouble is None or now > self.trouble + _CALM_AFTER
        return is_calm and now < deadline and not self.ledger.draw(Purpose.ROUTINE, cost)

    def _look_up(self, names: list[str], earlier: Record) -> dict[str, _Outcome]:
        """Leaves out the stragglers, which stay owed and get a fetch of their own."""
        waiting, found = names[::-1], dict[str, _Outcome]()
        arrivals: SimpleQueue[tuple[str, _Outcome]] = SimpleQueue()
        self._resolver.reload()

        def work() -> None:
            while True:
                name = waiting.pop()  # the IndexError ends it
                (source, latest, _), is_urgent = _value(name, earlier), bool(self.names.get(name))
                try:
                    arrivals.put((name, self._resolver.resolve(name, source, latest, is_urgent)))
                except Exception as error:
                    arrivals.put((name, error))

        # A near resolver answers them all in turn, for less than their threads would cost.
        futures.wait([jobs.submit(work)], _ALONE_FOR)
        for _ in waiting[: _MOST_AT_ONCE - 1]:
            jobs.submit(work)
        with suppress(Empty):
            while len(found) < len(names):
                found.update([arrivals.get(timeout=_STRAGGLE if found else 60)])
        waiting.clear()
        return found

    def _is_new(self, name: str, record: Record) -> bool:
        """Whether we have no answer that was fresh when the name came to be wanted, or since."""
        return record.lifetimes.get(name, _NEVER).expires < self._wanted_since.get(name, -math.inf)

    def _is_owed(self, name: str, record: Record) -> bool:
        asked = record.lifetimes.get(name, _NEVER).asked
        return self._is_new(name, record) or asked < self._owed.get(name, -math.inf)
