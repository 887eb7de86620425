"""Locks between processes, for which nobody waits for ever."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Optional


class Lock:
    """Ends with its process. Its file is private, so that no other user can hold root up."""

    def __init__(self, path: Path, or_folder: bool = True) -> None:
        """With `or_folder`, on a disk that takes no file every copy settles on the same folder."""
        self._path, self._or_folder = path, or_folder
        self._descriptor: Optional[int] = None

    def hold(self, timeout: float = 0) -> bool:
        """Takes it if it comes free. Call it again and again: a deleted lock excludes nobody."""
        with contextlib.suppress(OSError):
            if self._descriptor is not None and os.path.samefile(self._descriptor, self._path):
                return True
        self.release()
        self._descriptor, deadline = self._open(), time.monotonic() + timeout
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() >= deadline:
                self.release()
                return False
            time.sleep(0.005)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> int:
        try:
            self._path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            return os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            if not self._or_folder:
                raise
            return os.open(next(filter(Path.is_dir, self._path.parents)), os.O_RDONLY)


@contextlib.contextmanager
def locked(folders: Sequence[Path], name: str, timeout: float) -> Iterator[bool]:
    """Locks `name` in each folder that lets it. False if another process would not let go.

    One full or read-only folder must not leave callers unguarded.
    """
    with contextlib.ExitStack() as held:
        won = True
        for folder in dict.fromkeys(map(os.path.realpath, folders)):
            with contextlib.suppress(OSError):
                held.callback((lock := Lock(Path(folder, name), or_folder=False)).release)
                won = won and lock.hold(timeout)
        yield won
