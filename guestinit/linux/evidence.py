"""The kernel's own NFS file handles, which it gives up without asking the server."""

import math
import os
import struct
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from guestinit import child
from guestinit.errors import HungError
from guestinit.linux import holders, libc
from guestinit.linux.nfsfs import Superblock, Tables
from guestinit.model import Identity, Mount, Witness, ancestors

_MOST_READERS, _MOST_WRITERS = 8, 256
_WRAPPING = struct.Struct("=IIIH")  # fs/nfs/export.c: file id (high, low), type, handle size
_TIMEOUT, _NESTED_TIMEOUT = 10, 1
_FRESH_FOR = 0.5  # seconds in which volumes that move together share one search of /proc

_Root = Optional[tuple[Witness, int]]


class _Search(NamedTuple):
    files: Mapping[str, list[Witness]]  # by device
    roots: Mapping[tuple[str, str], _Root]  # by mountpoint and device
    nested: Collection[str]  # mountpoints whose roots were left out
    superblocks: Mapping[str, Superblock]


class Evidence:
    def __init__(self, proc: Path, read_tables: Callable[[], Tables]) -> None:
        self._proc = proc
        self._read_tables = read_tables
        self._lock = threading.Lock()
        self._found = _Search({}, {}, frozenset(), {})
        self._scope: object = None
        self._searched: object = None  # the scope at the last search
        self._expires = -math.inf

    def note(self, tables: Tables) -> None:
        """A new mount makes a search out of date. Another volume's move does not."""
        self._scope = [(m.mountpoint, m.device) for m in tables.mounts], tables.superblocks

    def gather(self, asked: Sequence[Mount]) -> dict[str, Identity]:
        now = time.monotonic()  # the wait for our turn does not count
        with self._lock:
            if now > self._expires or self._searched != self._scope:
                scope, work = self._scope, partial(_search, self._proc, self._read_tables())
                self._found = child.call(work, _TIMEOUT, "reading file handles")
                self._searched, self._expires = scope, time.monotonic() + _FRESH_FOR
            files, roots, nested, superblocks = self._found

        identities = {}
        for mount in asked:
            found = roots.get((mount.mountpoint, mount.device))
            if mount.mountpoint in nested:
                with suppress(HungError):
                    task = f"reaching {mount.mountpoint}"
                    found = child.call(partial(root, mount), _NESTED_TIMEOUT, task)
            if block := superblocks.get(mount.device):
                top, changed = found or (None, None)
                opened = tuple(file for file in files[mount.device] if file != top)
                identities[mount.device] = Identity(block.version, block.fsid, top, changed, opened)
        return identities


def _search(proc: Path, tables: Tables) -> _Search:
    mounts, _, superblocks = tables
    # The way to a nested mount leads through another server, which may be the dead one.
    paths = {mount.mountpoint for mount in mounts}
    nested = {path for path in paths if not paths.isdisjoint(ancestors(path))}
    direct = (mount for mount in mounts if mount.mountpoint and mount.mountpoint not in nested)
    roots = {(mount.mountpoint, mount.device): root(mount) for mount in direct}
    return _Search(open_files(proc, superblocks), roots, nested, superblocks)


def unwrap(kernel_handle: bytes, writing: bool = False) -> Witness:
    high, low, _, size = _WRAPPING.unpack_from(kernel_handle)
    return Witness(kernel_handle[_WRAPPING.size :][:size], high << 32 | low, writing)


def root(mount: Mount) -> _Root:
    """A mount's root and its cached ctime, unless something else is at that path."""
    with suppress(OSError):
        cached = libc.cached_stat(mount.mountpoint)
        if cached.device == mount.device:
            return unwrap(libc.file_handle(mount.mountpoint)), cached.changed
    return None


def open_files(proc: Path, devices: Collection[str]) -> dict[str, list[Witness]]:
    """Files that are open on each device, in any mount namespace, those being written first."""
    found: dict[str, set[Witness]] = {device: set() for device in devices}
    for link in _links(proc):
        with suppress(OSError):
            device = libc.cached_stat(link).device
            if device in found:
                # A descriptor's link has the permissions that the file was opened with.
                writing = "/fd/" in link and bool(os.lstat(link).st_mode & 0o200)
                found[device].add(unwrap(libc.file_handle(link), writing))
    return {
        device: [file for file in files if file.writing][:_MOST_WRITERS]
        + [file for file in files if not file.writing][:_MOST_READERS]
        for device, files in found.items()
    }


def _links(proc: Path) -> Iterator[str]:
    """Every descriptor that may be on NFS, and one link to each program and working directory."""
    shared = {}
    for process in holders.processes(proc).values():
        if holders.target_of(f"{process}/exe"):  # most are the kernel's threads, which have none
            for link, target in holders.open_paths(process):
                if "/fd/" not in link:
                    shared[target] = link
                elif not target.startswith(("/dev/", "/proc/", "/sys/")):
                    yield link
    yield from shared.values()
