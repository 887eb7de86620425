"""One line on a terminal that says what a command is waiting for. A log gets none of it."""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Callable

from guestinit.runtime import jobs, logs
from guestinit.runtime.terminal import is_terminal, printable
from guestinit.status.documents import Status

_TICK = 0.2


def is_seen() -> bool:
    return is_terminal(sys.stderr)


@contextlib.contextmanager
def shown(doing: str, names: Sequence[str] = ()) -> Iterator[Callable[[Status], None]]:
    """Yields a function to call with each new status document."""
    if not is_seen():
        yield lambda report: None
        return
    started = time.monotonic()
    done = threading.Event()
    text = doing

    def update(report: Status) -> None:
        nonlocal text
        text = _summary(report, names) or doing

    def draw() -> None:
        spinner = itertools.cycle("|/-\\")
        while not done.is_set():
            line = printable(f"{next(spinner)} {time.monotonic() - started:.0f} s  {text}")
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            _write(line[: width - 1])
            done.wait(_TICK)
        _write("")

    drawing = jobs.submit(draw)
    try:
        yield update
    finally:
        done.set()
        futures.wait([drawing], 1)


def _summary(report: Status, names: Sequence[str]) -> str:
    volumes = [volume for volume in report["volumes"] if not names or volume["name"] in names]
    late = [volume for volume in volumes if volume["state"] != "mounted"]
    if not late:
        return ""
    first = f"{late[0]['name']}: {late[0]['reason'] or late[0]['state']}"
    return f"{len(volumes) - len(late)} of {len(volumes)} mounted; {first}"


def _write(line: str) -> None:
    # Past Python's buffer, whose lock a forked child could otherwise inherit while it is held.
    os.write(sys.stderr.fileno(), (logs.ERASE_LINE + line).encode(errors="replace"))
