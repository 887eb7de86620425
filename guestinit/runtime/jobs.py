"""Background work, one job per key, whose results return to the main loop."""

from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, Callable, TypeVar

from guestinit.runtime import threads

T = TypeVar("T")


class Jobs:
    """All state belongs to the main loop: a job only computes, and `finish` applies its result."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._running: dict[Hashable, Callable[[Future[Any]], None]] = {}
        self._done: deque[tuple[Hashable, Future[Any]]] = deque()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._running

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self, key: Hashable, work: Callable[[], T], finish: "Callable[[Future[T]], None]"
    ) -> None:
        """Does nothing while a job with this key is running."""
        if key not in self._running:
            self._running[key] = finish
            threads.submit(work).add_done_callback(partial(self._ended, key))

    def collect(self) -> bool:
        """Finishes the jobs that have ended, and says whether there were any."""
        ended = len(self._done)
        for _ in range(ended):
            key, outcome = self._done.popleft()
            self._running.pop(key)(outcome)
        return ended > 0

    def _ended(self, key: Hashable, outcome: "Future[Any]") -> None:
        self._done.append((key, outcome))
        self._wake()
