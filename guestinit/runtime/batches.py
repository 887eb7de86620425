"""Lets workers that want the same costly thing at the same moment have it done once for all."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Callable, Generic, Optional, TypeVar

T = TypeVar("T")

_LINGER = 0.01  # seconds without a newcomer, after which a batch sets off


class Batches(Generic[T]):
    """No batch waits for another. `work` must be safe to repeat."""

    def __init__(self, work: Callable[[Sequence[T]], None]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._open: Optional[tuple[list[T], Future[None]]] = None

    def do(self, item: T) -> None:
        """Returns once it is done. When a batch fails, each tries alone, and gets its own error."""
        with self._lock:
            items, outcome = self._open = self._open or ([], Future())
            items.append(item)
            is_first = len(items) == 1
        if is_first:
            self._lead(items, outcome)
        if outcome.exception() and len(items) > 1:
            return self._work([item])
        return outcome.result()

    def _lead(self, items: Sequence[T], outcome: "Future[None]") -> None:
        seen = 0
        while seen < (seen := len(items)):
            time.sleep(_LINGER)
        with self._lock:
            self._open = None
        try:
            self._work(items)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
