"""The names that volumes are found by. A fetch looks up those that are due."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Optional, Union

from guestinit.config import Config
from guestinit.model import Candidate, Candidates, Machine
from guestinit.runtime import jobs
from guestinit.runtime.logs import cause
from guestinit.sources.budget import Purpose
from guestinit.sources.dns import upgrade
from guestinit.sources.dns.confirm import confirm
from guestinit.sources.dns.query import LONGEST_TTL, in_order
from guestinit.sources.dns.resolver import Resolved, Resolver
from guestinit.sources.dns.rotation import History
from guestinit.sources.feed import Feed, FetchError
from guestinit.sources.record import Answer, Lifetime, Record
from guestinit.sources.schedule import DNS_LIMIT, DNS_PACE, MIN_TTL

_MOST_AT_ONCE = 16
_ALONE_FOR = 0.05  # seconds
_STRAGGLE = 0.3  # seconds for which answers wait for the other names' answers
_NEVER = Lifetime(-math.inf, -math.inf)
_CONFIRM_FOR = 5  # seconds of one fetch
_CALM_AFTER = 30  # seconds of an outage, for which its lookups must wait for nothing
_TTL_ROUNDING = 1.5  # seconds
_KEPT_FOR = 600  # seconds, for a name that is not wanted: others' mounts are found late in a start


def _value(found: Resolved, history: History) -> str:
    """A denial hides what the resolver gave before."""
    lately = in_order(a for a, s in history.sightings.items() if found.addresses or s.is_foreign)
    extra = (f"+{address}" for address in lately if address not in found.addresses)
    return " ".join([found.source, *found.addresses, *extra])


def _parse(value: str) -> tuple[list[str], list[str]]:
    """The addresses of the latest answer, and the others."""
    latest, *others = value.split(" +")
    return latest.split()[1:], others


def _history(name: str, earlier: Answer) -> History:
    """Only a name's value outlives a boot, and shows no more than whether it was rotating."""
    if name in earlier.histories:
        return earlier.histories[name]
    latest, others = _parse(earlier.values.get(name, ""))
    if name in earlier.lifetimes:  # it has been in use in this boot
        return History().heard(latest).heard(others, True, lambda _: False)
    return History().heard(others).heard(latest)._replace(rotates=True) if others else History()


def _is_news(name: str, found: Union[Resolved, Exception], earlier: Answer) -> bool:
    given = {*found.addresses, *(found.newer or ())} if isinstance(found, Resolved) else set()
    return not given <= _history(name, earlier).sightings.keys()


def _is_fresh(found: Resolved, before: Sequence[str], history: History, now: float) -> bool:
    """A cache counts its TTL down. libc shows none, and we cut a long one short."""
    if not (found.may_be_cached and history.sightings) or found.addresses != tuple(before):
        return True
    if found.newer:  # its own servers know better
        return False
    if found.source != "dns" or found.ttl >= LONGEST_TTL:
        return now >= history.cached_until
    return now + found.ttl > history.cached_until + _TTL_ROUNDING


class DnsFeed(Feed):
    """A value is the name's source, "dns", "hosts" or "resolver", and then its addresses.

    Those of the latest answer come first. Others that it has lately given, or that only its own
    servers give, follow, each after a plus sign.
    """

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
        known = {*names, *self.record.answer.lifetimes}
        self._owed = {name: at for name, at in self._owed.copy().items() if name in known}
        self.names, self._is_complete = names, complete
        self.trouble = max(filter(None, names.values()), default=None)
        if new and self.unfinished(self.record.answer):
            self.schedule.ask(purpose, now)

    def demand(self) -> None:
        """Past the cache, also for a name that is wanted only once the metadata has been read."""
        self._owed |= dict.fromkeys(self.record.answer.lifetimes, time.monotonic())
        self._resolver.forget()
        self._is_demanded = True
        self.schedule.ask(Purpose.COMMAND, time.monotonic())

    def retry_failed(self) -> None:
        answer, last = self.record.answer, self.schedule.last
        if answer.faults and last:
            self._owed |= dict.fromkeys(answer.faults, time.monotonic())
            self.schedule.ask(Purpose.RECOVERY, last.ended + DNS_PACE.shortest)

    def candidates(
        self, name: str, source: Optional[str] = None, in_outage: bool = False
    ) -> Candidates:
        answer = self.record.answer
        pending = self._is_new(name, answer) and not self.put_off
        if name not in answer.lifetimes and (pending or name not in answer.values):
            # An earlier boot's address may be a stranger's by now: it is the last resort.
            return Candidates(pending=pending)
        value = answer.values.get(name, "dns")
        origin, (latest, others) = source or value.partition(" ")[0], _parse(value)
        gone = _history(name, answer).superseded() if in_outage else ()
        live = name in answer.lifetimes and name not in answer.faults
        found = tuple(
            Candidate(address, origin, live and address not in gone, needs_proof=address in others)
            for address in (*latest, *others)
        )
        lack = None if found else f"DNS has no address for {name.rstrip('.')}"
        note = answer.faults.get(name, lack)
        return Candidates(found, pending, (note,) if note else ())

    def unfinished(self, answer: Answer) -> bool:
        return any(self._is_owed(name, answer) for name in self.names)

    def keys_due(self, earlier: Answer, purpose: Purpose) -> list[str]:
        def is_due(name: str, trouble: Optional[float]) -> bool:
            # A name that keeps failing is slow, and must not hold up one that a move waits for.
            if purpose is Purpose.RECOVERY and self.trouble and (trouble or name in earlier.faults):
                return trouble is not None
            return earlier.lifetimes.get(name, _NEVER).expires <= time.monotonic()

        owed = [name for name in self.names if self._is_owed(name, earlier)]
        return owed or [name for name, trouble in self.names.items() if is_due(name, trouble)]

    def cost(self, keys: list[str]) -> float:
        return len(keys) / (len(self.names) or 1)

    def read(self, keys: list[str], earlier: Answer) -> Answer:
        asked, names = time.monotonic(), self.names
        is_demanded, self._is_demanded = self._is_demanded, False
        self._owed.update(dict.fromkeys(keys, asked))
        values = {n: v for n, v in earlier.values.items() if n in names or not self._is_complete}
        faults = {name: fault for name, fault in earlier.faults.items() if name in names}
        lifetimes = {name: each for name, each in earlier.lifetimes.items() if name in names}
        histories = {
            name: each
            for name, each in earlier.histories.items()
            if name in names or asked < each.cached_until + _KEPT_FOR
        }
        outcomes = self._look_up(keys, values)
        # A move waits for the end of this fetch, so nothing is confirmed in it.
        is_urgent = any(names.get(n) and _is_news(n, each, earlier) for n, each in outcomes.items())
        until = asked if is_urgent else asked + _CONFIRM_FOR
        for name, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                faults[name], ttl = f"cannot look up {name.rstrip('.')}: {cause(outcome)}", 0.0
            else:
                histories[name], ttl = self._weigh(
                    name, outcome, earlier, asked, until, is_demanded
                )
                values[name] = _value(outcome, histories[name])
                faults.pop(name, None)
            lifetimes[name] = Lifetime(asked, asked + max(ttl, MIN_TTL))
        answer = Answer(values, faults, lifetimes=lifetimes, histories=histories)
        if outcomes and outcomes.keys() <= faults.keys() and not self.unfinished(answer):
            raise FetchError(faults[min(outcomes)], answer=answer)
        return answer

    def _weigh(
        self,
        name: str,
        found: Resolved,
        earlier: Answer,
        asked: float,
        until: float,
        is_demanded: bool,
    ) -> tuple[History, float]:
        """The name's history with this answer in it, and the seconds until its next lookup."""
        latest, history = found.addresses, _history(name, earlier)
        if found.source == "hosts":  # which shows every address each time
            return History().heard(latest), found.ttl
        before, _ = _parse(earlier.values.get(name, ""))
        if is_fresh := _is_fresh(found, before, history, asked):
            history = history.heard(latest)._replace(cached_until=asked + found.ttl)
        if found.newer:
            history = history.heard_in_an_outage(found.newer)
        history = history.without_the_withdrawn(latest)
        if not latest:
            return history, found.ttl
        history, is_cut_short = confirm(
            history,
            latest,
            history.overdue(latest, is_demanded),
            partial(self._resolver.samples, found),
            partial(self._may_ask, name, until),
        )
        is_unsure = history.overdue(latest) and (is_cut_short or is_fresh)
        return history, 0 if is_unsure else found.ttl

    def _may_ask(self, name: str, deadline: float) -> bool:
        """Pays for one more query, which is half a lookup, from what recovery does not need."""
        now = time.monotonic()
        is_calm = self.trouble is None or now > self.trouble + _CALM_AFTER
        cost = self.cost([name]) / 2
        return is_calm and now < deadline and not self.ledger.draw(Purpose.ROUTINE, cost)

    def _gist(self) -> object:
        histories = self.record.answer.histories
        return super()._gist(), {name: each.superseded() for name, each in histories.items()}

    def _look_up(
        self, names: list[str], earlier: Mapping[str, str]
    ) -> dict[str, Union[Resolved, Exception]]:
        """Leaves out the stragglers, which stay owed and get a fetch of their own."""
        waiting, found = names[::-1], dict[str, Union[Resolved, Exception]]()
        arrivals: SimpleQueue[tuple[str, Union[Resolved, Exception]]] = SimpleQueue()
        resolve = self._resolver.prepare()

        def work() -> None:
            while True:
                name = waiting.pop()  # the IndexError ends it
                try:
                    known = earlier.get(name, "").partition(" +")[0].split()
                    arrivals.put((name, resolve(name, known, bool(self.names.get(name)))))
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

    def _is_new(self, name: str, answer: Answer) -> bool:
        """Whether we have no answer that was fresh when the name came to be wanted, or since."""
        return answer.lifetimes.get(name, _NEVER).expires < self._wanted_since.get(name, -math.inf)

    def _is_owed(self, name: str, answer: Answer) -> bool:
        asked = answer.lifetimes.get(name, _NEVER).asked
        return self._is_new(name, answer) or asked < self._owed.get(name, -math.inf)

    def _load(self) -> Record:
        return self._archive.load() or upgrade.load(self._archive)
