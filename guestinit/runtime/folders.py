"""Walks paths with care: a symlink on the way could be a user's, or lead to a dead server."""

import os
import re
import stat
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Optional

# File systems besides NFS whose calls may never return, by the start of their type's name.
MAY_BLOCK = ("autofs", "fuse", "cifs", "smb", "ceph", "9p", "glusterfs", "lustre")

_MOST_LINKS = 40
_ESCAPE = re.compile(r"\\([01][0-7][0-7])")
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


def open_to_users(path: str) -> Optional[str]:
    """The first folder on the way in which a user could put a symlink in the way's place."""
    above = PurePath(path).parents
    with suppress(FileNotFoundError):
        for folder in reversed(above):
            found = os.lstat(folder)
            is_guarded = found.st_mode & stat.S_ISVTX and folder != above[0]
            if found.st_uid not in (0, os.geteuid()) or (found.st_mode & 0o022 and not is_guarded):
                return str(folder)
    return None


def follow(path: str, remote: Container[str]) -> tuple[str, list[str]]:
    """The real path, and the links on the way. Reads nothing remote, since that could block."""
    resolved: list[str] = []
    ahead = path.split("/")[::-1]
    links: list[str] = []
    while ahead:
        part = ahead.pop()
        if part == "..":
            del resolved[-1:]
        elif part not in ("", "."):
            resolved.append(part)
            here = "/" + "/".join(resolved)
            if len(links) < _MOST_LINKS and not is_within(here, remote):
                with suppress(OSError):
                    target = os.readlink(here)
                    links.append(here)
                    resolved = [] if target.startswith("/") else resolved[:-1]
                    ahead += target.split("/")[::-1]
    return "/" + "/".join(resolved), links


def unescape(field: str) -> str:
    """Of one of Linux's mount tables."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


def is_within(path: str, mountpoints: Container[str]) -> bool:
    while path and path not in mountpoints:
        path = path.rpartition("/")[0]
    return bool(path)
