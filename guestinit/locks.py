"""Locks between processes, for which nobody waits for ever."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def locked(folders: Sequence[Path], name: str, patience: float) -> Iterator[bool]:
    """Locks `name` in each folder that lets it. False if another process would not let go.

    One full or read-only folder must not leave callers unguarded. The file is private, so that
    no other user can hold root up.
    """
    deadline = time.monotonic() + patience
    with contextlib.ExitStack() as files:
        won = True
        for folder in dict.fromkeys(map(os.path.realpath, folders)):
            with contextlib.suppress(OSError):
                os.makedirs(folder, 0o755, exist_ok=True)
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                descriptor = os.open(os.path.join(folder, name), flags, 0o600)
                files.callback(os.close, descriptor)
                won = won and acquire(descriptor, deadline)
        yield won


def acquire(descriptor: int, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
