"""How long to wait before trying again. The caller adds any jitter."""

import time
from typing import Callable, TypeVar

T = TypeVar("T")


def doubling(attempts: int, first: float, most: float) -> float:
    return min(first * 2.0 ** min(attempts - 1, 32), most)


def in_proportion(lasted: float, least: float, most: float, share: float = 1 / 4) -> float:
    """A share of the time that a fault has lasted, so its end is noticed at most that much late."""
    return min(max(lasted * share, least), most)


def next_beat(now: float, period: float) -> float:
    """Routine work keeps in step, so that the loop wakes once for all of it."""
    return (now // period + 1) * period


def until(look: Callable[[], T], timeout: float) -> T:
    """Looks until it gives something, or the time is up. For workers."""
    deadline = time.monotonic() + timeout
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found
