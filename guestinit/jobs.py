"""Background work, one job per key, whose results return to the main loop."""

import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

T = TypeVar("T")


class Jobs:
    """Jobs run on daemon threads, so that a slow one cannot hold up an exit.

    All state belongs to the main loop: a job only computes, and `finish` applies its result.
    """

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
            threading.Thread(target=self._run, args=(key, work), daemon=True).start()

    def collect(self) -> bool:
        """Finishes the jobs that have ended, and says whether there were any."""
        ended = len(self._done)
        for _ in range(ended):
            key, outcome = self._done.popleft()
            self._running.pop(key)(outcome)
        return ended > 0

    def _run(self, key: Hashable, work: Callable[[], object]) -> None:
        outcome: Future[object] = Future()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        self._done.append((key, outcome))
        self._wake()
