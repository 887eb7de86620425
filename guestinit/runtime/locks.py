"""Locks between processes, for which nobody waits for ever."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def locked(folders: Sequence[Path], name: str, timeout: float) -> Iterator[bool]:
    """Locks `name` in each folder that lets it. False if another process would not let go.

    One full or read-only folder must not leave callers unguarded.
    """
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as files:
        won = True
        for folder in dict.fromkeys(map(os.path.realpath, folders)):
            with contextlib.suppress(OSError):
                descriptor = open_lock(Path(folder, name))
                files.callback(os.close, descriptor)
                won = won and acquire(descriptor, deadline)
        yield won


def open_lock(path: Path) -> int:
    """The file is private, so that no other user can hold root up."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def acquire(descriptor: int, deadline: float = 0) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
