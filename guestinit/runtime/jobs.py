"""Background work, whose results return to the main loop."""

import contextlib
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

T = TypeVar("T")


def submit(work: Callable[[], T]) -> "Future[T]":
    """On a thread of its own: in a pool it could wait behind stuck work, or hold up an exit."""
    outcome: Future[T] = Future()

    def perform() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=perform, daemon=True).start()
    except RuntimeError as error:  # at the limit of tasks, or of memory
        outcome.set_exception(error)
    return outcome


class Jobs:
    """All state belongs to the main loop: a job only computes, and `finish` applies its result."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self._running: dict[str, dict[Hashable, Callable[[Any], object]]] = defaultdict(dict)
        self._done: deque[tuple[str, Hashable, Future[Any]]] = deque()

    def running(self, kind: str) -> Collection[Hashable]:
        return self._running[kind].keys()

    def start(
        self,
        kind: str,
        key: Hashable,
        work: Callable[[], T],
        finish: "Callable[[Future[T]], object]" = lambda _: None,
    ) -> None:
        """Does nothing while this job is running. `finish` may return False for "no news"."""

        def ended(outcome: "Future[T]") -> None:
            self._done.append((kind, key, outcome))
            self.wake()

        if key not in self._running[kind]:
            self._running[kind][key] = finish
            submit(work).add_done_callback(ended)

    def collect(self) -> bool:
        """Finishes the jobs that have ended, and says whether any brought news."""
        news = False
        for _ in range(len(self._done)):
            kind, key, outcome = self._done.popleft()
            news |= self._running[kind].pop(key)(outcome) is not False
        return news


class Waker:
    """Lets jobs and signal handlers end the main loop's `poll`."""

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.reader.setblocking(False)
        self.writer.setblocking(False)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # if it is full, the loop is awake already
            self.writer.send(b"!")

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.reader.recv(65536)
