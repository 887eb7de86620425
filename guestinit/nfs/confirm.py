"""A move is done only once the kernel's own I/O gets through."""

import errno
import os
from collections.abc import Sequence

from guestinit.errors import GuestinitError
from guestinit.model import Move
from guestinit.runtime import child

_CONFIRM_TIMEOUT = 4
# The server refuses squashed root, or the mountpoint is hidden: neither says that I/O fails.
_ANSWERS = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR)


def await_io(moves: Sequence[Move], timeout: float = _CONFIRM_TIMEOUT) -> None:
    paths = [sorted((m.mountpoint for m in each.mounts if m.mountpoint), key=len) for each in moves]
    child.call(f"I/O on {paths[0][0]}", timeout, _touch, paths)


def _touch(groups: Sequence[Sequence[str]]) -> None:
    for paths in groups:
        for path in paths:
            try:
                os.statvfs(path)  # never comes from a cache
            except OSError as error:
                if error.errno == errno.ESTALE and path != paths[-1]:  # it went along dead
                    continue
                if error.errno not in _ANSWERS:
                    raise GuestinitError(f"I/O on {path} fails: {error.strerror}") from None
            break
