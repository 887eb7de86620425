"""When to try an address again."""

import random
import time
from collections.abc import Callable
from typing import Optional

from cachetools import LRUCache, TTLCache

from guestinit.addresses.model import IP, Address, Assigned, Failure
from guestinit.runtime.backoff import doubling, in_proportion

_FREE_CHANGES = 4  # a network manager that restarts may wipe an address more than once
_LONGEST_PAUSE = 60
_CALM = 180  # seconds without a change, after which the earlier ones are forgotten
_LONGEST_RETRY = 30

_Key = tuple[Address, str, Optional[IP]]  # an edited entry starts afresh


class Pacing:
    """Every change that we make wakes us again, so repeated changes have to slow down."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # How many changes there have been and when the last was; the last failure, and since when.
        self._changes: TTLCache[_Key, tuple[int, float]] = TTLCache(1024, _CALM, clock)
        self._failures: LRUCache[_Key, tuple[Failure, float]] = LRUCache(1024)

    def record(self, wanted: Assigned, failure: Optional[Failure]) -> None:
        key, now = _key(wanted), self._clock()
        if failure is None or failure.touched:
            self._changes[key] = self._changes.get(key, (0, now))[0] + 1, now
        _, since = self._failures.pop(key, (None, now))
        if failure:
            self._failures[key] = (failure, since)

    def failure(self, wanted: Assigned) -> Optional[Failure]:
        return self._failures.get(_key(wanted), (None, 0))[0]

    def pause(self, wanted: Assigned) -> float:
        """Seconds until it may be changed again."""
        count, last = self._changes.get(_key(wanted), (0, 0))
        if count < _FREE_CHANGES:
            return 0
        length = doubling(count - _FREE_CHANGES + 1, 1, _LONGEST_PAUSE)
        return max(0, last + length - self._clock())

    def retry(self, wanted: Assigned) -> float:
        """Soon at first, as in a hand-over. Jitter parts two guests that want one address."""
        now = self._clock()
        _, since = self._failures.get(_key(wanted), (None, now))
        wait = in_proportion(0.4 * (now - since), 1, _LONGEST_RETRY) * random.uniform(0.5, 1.5)
        return max(wait, self.pause(wanted))


def _key(wanted: Assigned) -> _Key:
    return wanted.address, wanted.link.name, wanted.gateway
