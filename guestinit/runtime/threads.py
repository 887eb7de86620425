"""Threads that are used again, since starting one costs more than most jobs do.

Unlike a ThreadPoolExecutor's, they have no limit, so no job waits behind one that is stuck, and
they cannot hold up an exit.
"""

import os
import sys
import threading
import time
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Callable, TypeVar

T = TypeVar("T")

_IDLE_FOR = 90  # seconds, after which a thread ends
_FEW = 3
_SAMPLE, _LONGEST_RUSH = 0.01, 1
_TURN = 0.1

_lock = threading.Lock()
_workers: set["_Worker"] = set()
_idle: list["_Worker"] = []  # the last to rest is the first to work, so that the others can end
os.register_at_fork(after_in_child=_idle.clear)


def submit(work: Callable[[], T]) -> "Future[T]":
    outcome: Future[T] = Future()
    with _lock:
        worker = _idle.pop() if _idle else None
    try:
        (worker or _Worker()).inbox.put((work, outcome))
    except RuntimeError as error:  # at the limit of tasks, or of memory
        outcome.set_exception(error)
    return outcome


def take_long_turns() -> None:
    """Each thread that waits for the interpreter wakes once a turn. With Python's 5 ms, fifty of
    them leave little time for work, and ours all block soon by themselves."""
    sys.setswitchinterval(_TURN)


def sit_out_rush() -> None:
    """Waits while many jobs keep the interpreter busy, so that their results arrive together."""
    deadline = time.monotonic() + _LONGEST_RUSH
    while len(_workers) - len(_idle) > _FEW and time.monotonic() < deadline:
        before = time.process_time() - time.thread_time()
        time.sleep(_SAMPLE)
        if time.process_time() - time.thread_time() - before < _SAMPLE / 10:
            return


class _Worker:
    def __init__(self) -> None:
        self.inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()
        _workers.add(self)

    def _serve(self) -> None:
        while True:
            try:
                _perform(*self.inbox.get(timeout=_IDLE_FOR))
            except Empty:
                with _lock:
                    if self in _idle:  # or else a job is on its way
                        _idle.remove(self)
                        _workers.remove(self)
                        return
            else:
                with _lock:
                    _idle.append(self)


def _perform(work: Callable[[], T], outcome: "Future[T]") -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
