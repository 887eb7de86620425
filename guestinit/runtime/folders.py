"""Reaches a folder without following a symlink, which a user could have put in the way."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Linux's, which needs no right to read: a folder on the way may be on a volume that squashes root.
_ON_THE_WAY = getattr(os, "O_PATH", 0)


@contextmanager
def opened(path: str, make: bool = False, to_read: bool = True) -> Iterator[int]:
    """A descriptor. Raises OSError at a symlink. `path` is absolute, and has no `..`."""
    parts = list(filter(None, path.split("/")))
    descriptor = os.open("/", _FLAGS)
    try:
        for left, part in zip(range(len(parts), 0, -1), parts):
            flags = _FLAGS if left == 1 and to_read else _FLAGS | _ON_THE_WAY
            try:
                inner = os.open(part, flags, dir_fd=descriptor)
            except FileNotFoundError:
                if not make:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(part, 0o755, dir_fd=descriptor)
                inner = os.open(part, flags, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)


def is_roots(path: str) -> bool:
    """Whether only root could have put this there. Whoever can write to a folder on the way could
    have moved one of root's own."""
    try:
        own, *above = map(os.lstat, (PurePath(path), *PurePath(path).parents))
    except OSError:
        return False
    is_closed = all(not each.st_mode & 0o022 or each.st_mode & stat.S_ISVTX for each in above)
    return is_closed and all(each.st_uid == 0 for each in (own, *above))
