"""When to try an address again."""

import random
import time
from collections.abc import Callable, Collection
from typing import Optional

from guestinit.addresses.model import IP, Address, Failure, Placed

_FREE_CHANGES = 4  # a network manager that restarts may wipe an address more than once
_LONGEST_PAUSE = 60
_CALM = 180  # seconds without a change, after which the earlier ones are forgotten
_LONGEST_RETRY = 30

_Key = tuple[Address, str, Optional[IP]]  # an edited entry starts afresh


class Pacing:
    """Every change that we make wakes us again, so repeated changes have to slow down."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changes: dict[_Key, tuple[int, float]] = {}  # how many, and when the last was
        self._failures: dict[_Key, tuple[Failure, float]] = {}  # the last, and when the first was

    def record(self, placed: Placed, failure: Optional[Failure]) -> None:
        key, now = _key(placed), self._clock()
        if failure is None or failure.touched:
            count, last = self._changes.get(key, (0, now))
            self._changes[key] = (count + 1 if now - last < _CALM else 1, now)
        _, since = self._failures.pop(key, (None, now))
        if failure:
            self._failures[key] = (failure, since)

    def keep(self, listed: Collection[Address]) -> None:
        """Forgets every address but these."""
        for memory in (self._changes, self._failures):
            for key in [key for key in memory if key[0] not in listed]:
                del memory[key]

    def failure(self, placed: Placed) -> Optional[Failure]:
        return self._failures.get(_key(placed), (None, 0))[0]

    def pause(self, placed: Placed) -> float:
        """Seconds until it may be changed again."""
        count, last = self._changes.get(_key(placed), (0, 0))
        if count < _FREE_CHANGES:
            return 0
        length = min(2.0 ** min(count - _FREE_CHANGES, 10), _LONGEST_PAUSE)
        return max(0, last + length - self._clock())

    def retry(self, placed: Placed) -> float:
        """Soon at first, as in a hand-over. Jitter parts two guests that want one address."""
        now = self._clock()
        _, since = self._failures.get(_key(placed), (None, now))
        wait = min(max((now - since) / 10, 1), _LONGEST_RETRY) * random.uniform(0.5, 1.5)
        return max(wait, self.pause(placed))


def _key(placed: Placed) -> _Key:
    return placed.address, placed.link, placed.gateway
