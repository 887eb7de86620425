"""The names that volumes are found by. A fetch looks up those that are due."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Optional, Union

from guestinit.config import Config
from guestinit.model import Candidate, Candidates, Machine
from guestinit.runtime import jobs
from guestinit.runtime.logs import cause
from guestinit.sources.budget import Purpose
from guestinit.sources.dns import upgrade
from guestinit.sources.dns.resolver import Resolved, Resolver
from guestinit.sources.feed import Feed, FetchError
from guestinit.sources.record import Answer, Lifetime, Record
from guestinit.sources.schedule import DNS_LIMIT, DNS_PACE, MIN_TTL

_MOST_AT_ONCE = 16
_ALONE_FOR = 0.05  # seconds
_STRAGGLE = 0.3  # seconds for which answers wait for the other names' answers
_NEVER = Lifetime(-math.inf, -math.inf)


def _value(found: Resolved, kept: Sequence[str]) -> str:
    newer = kept if found.newer is None else found.newer
    extra = (f"+{address}" for address in newer if address not in found.addresses)
    return " ".join([found.source, *found.addresses, *extra])


class DnsFeed(Feed):
    """A value is the name's source, "dns", "hosts" or "resolver", and then its addresses.

    Those that only the name's own servers have given come last, each after a plus sign.
    """

    stem, is_strict = "names", False

    def __init__(self, config: Config, machine: Machine, workers: jobs.Jobs) -> None:
        super().__init__("dns", DNS_LIMIT, DNS_PACE, config, machine, workers)
        self.names: Mapping[str, Optional[float]] = {}  # each with the start of its trouble
        self._is_complete = False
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
        self.schedule.ask(Purpose.COMMAND, time.monotonic())

    def retry_failed(self) -> None:
        answer, last = self.record.answer, self.schedule.last
        if answer.faults and last:
            self._owed |= dict.fromkeys(answer.faults, time.monotonic())
            self.schedule.ask(Purpose.RECOVERY, last.ended + DNS_PACE.shortest)

    def candidates(self, name: str, source: Optional[str] = None) -> Candidates:
        answer = self.record.answer
        pending = self._is_new(name, answer) and not self.put_off
        if name not in answer.lifetimes and (pending or name not in answer.values):
            # An earlier boot's address may be a stranger's by now: it is the last resort.
            return Candidates(pending=pending)
        origin, *addresses = answer.values.get(name, "dns").split(" ")
        live = name in answer.lifetimes and name not in answer.faults
        found = tuple(
            Candidate(word.lstrip("+"), source or origin, live, needs_proof=word.startswith("+"))
            for word in addresses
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
        self._owed.update(dict.fromkeys(keys, asked))
        values = {n: v for n, v in earlier.values.items() if n in names or not self._is_complete}
        faults = {name: fault for name, fault in earlier.faults.items() if name in names}
        lifetimes = {name: each for name, each in earlier.lifetimes.items() if name in names}
        for name, outcome in (outcomes := self._look_up(keys, values)).items():
            if isinstance(outcome, Exception):
                faults[name], ttl = f"cannot look up {name.rstrip('.')}: {cause(outcome)}", 0.0
            else:
                is_cached = asked < earlier.lifetimes.get(name, _NEVER).expires
                kept = values.get(name, "").split(" +")[1:] if is_cached else []
                values[name], ttl = _value(outcome, kept), outcome.ttl
                faults.pop(name, None)
            lifetimes[name] = Lifetime(asked, asked + max(ttl, MIN_TTL))
        answer = Answer(values, faults, lifetimes=lifetimes)
        if outcomes and outcomes.keys() <= faults.keys() and not self.unfinished(answer):
            raise FetchError(faults[min(outcomes)], answer=answer)
        return answer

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
