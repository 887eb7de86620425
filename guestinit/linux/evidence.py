"""What the kernel knows of a mount's files, and gives up without asking the server."""

import errno
import os
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import HungError
from guestinit.linux import holders, libc, mountinfo
from guestinit.linux.nfsfs import Tables
from guestinit.model import Identity, Mount, Witness, ancestors, is_beneath
from guestinit.runtime import child

_MOST_READERS = 8
_WRAPPING = struct.Struct("=IIIH")  # fs/nfs/export.c: file id (high, low), type, handle size
_TIMEOUT, _LONGEST_TIMEOUT, _DISTANT_TIMEOUT = 10, 160, 2  # seconds
_FRESH_FOR = 0.5  # seconds in which volumes that move together share one search of /proc
_STILL_FOR = 10

_Place = tuple[str, str]  # a mountpoint and its device


class _Search(NamedTuple):
    files: Mapping[str, list[Witness]]
    roots: Mapping[_Place, Optional[Witness]]
    began: float
    ended: float

    def holds(self, silent_since: Optional[float]) -> bool:
        """To open a file takes a word from its server, so little changes while that is silent."""
        is_still = silent_since is not None and silent_since <= self.began
        return time.monotonic() < self.ended + (_STILL_FOR if is_still else _FRESH_FOR)


class Evidence:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._lock = threading.Lock()
        self._timeout: float = _TIMEOUT
        self._latest: dict[object, _Search] = {}
        self._distant_roots: dict[_Place, Witness] = {}

    def gather(
        self, asked: Sequence[Mount], tables: Tables, silent_since: Optional[float] = None
    ) -> dict[Mount, Identity]:
        # A new mount makes a search out of date. Another volume's move does not.
        scope = *map(_place, tables.mounts), *tables.superblocks.items()
        with self._lock:
            if not ((found := self._latest.get(scope)) and found.holds(silent_since)):
                found = self._search(tables)
                self._latest = {scope: found}
        files, roots, *_ = found

        identities = {}
        for mount in (mount for mount in asked if mount.device in tables.superblocks):
            block = tables.superblocks[mount.device]
            top = roots[_place(mount)] if _place(mount) in roots else self._distant_root(mount)
            opened = tuple(f for f in files[mount.device] if not top or f.fileid != top.fileid)
            root, changed = top if top and top.handle else None, top.changed if top else None
            identities[mount] = Identity(block.version, block.fsid, root, changed, opened)
        return identities

    def keep_only(self, mounts: Sequence[Mount]) -> None:
        for place in self._distant_roots.copy().keys() - map(_place, mounts):
            self._distant_roots.pop(place, None)

    def _search(self, tables: Tables) -> _Search:
        """The deadline follows the time that a search takes on this guest."""
        try:
            found = child.call("reading file handles", self._timeout, _search, self._proc, tables)
        except HungError:  # or there are very many descriptors, and the move must still be made
            self._timeout = min(2 * self._timeout, _LONGEST_TIMEOUT)
            raise
        self._timeout = min(max(4 * (found.ended - found.began), _TIMEOUT), _LONGEST_TIMEOUT)
        return found

    def _distant_root(self, mount: Mount) -> Optional[Witness]:
        """Read once. The way to it may lead through a server that has died since, or through
        autofs, to which every visit is a reason not to expire it."""
        if mount.mountpoint and _place(mount) not in self._distant_roots:
            with suppress(HungError):
                task = f"reaching {mount.mountpoint}"
                if top := child.call(task, _DISTANT_TIMEOUT, describe, mount):
                    self._distant_roots[_place(mount)] = top
        return self._distant_roots.get(_place(mount))


def _place(mount: Mount) -> _Place:
    return mount.mountpoint, mount.device


def _search(proc: Path, tables: Tables) -> _Search:
    began = time.monotonic()
    automatic = {path for path, kind in tables.others.items() if kind == "autofs"}
    remote = automatic | {mount.mountpoint for mount in tables.mounts}
    roots = {
        _place(mount): describe(mount)
        for mount in tables.mounts
        if mount.mountpoint and not (mount.namespace or mount.mountpoint in automatic)
        if remote.isdisjoint(ancestors(mount.mountpoint))
    }
    return _Search(open_files(proc, tables.superblocks), roots, began, time.monotonic())


def unwrap(kernel_handle: bytes) -> Witness:
    high, low, _, size = _WRAPPING.unpack_from(kernel_handle)
    return Witness(kernel_handle[_WRAPPING.size :][:size], high << 32 | low)


def wrap(file: Witness, kind: int) -> bytes:
    """The kernel's handle for a server's."""
    wrapped = _WRAPPING.pack(*divmod(file.fileid, 1 << 32), kind, len(file.handle)) + file.handle
    return wrapped + bytes(-len(wrapped) % 4)


def describe(mount: Mount, name: str = "") -> Optional[Witness]:
    """The mount's root, or a name in it, unless something else is at that path."""
    path = os.path.join(mount.mountpoint, name) if name else mount.mountpoint
    with suppress(OSError):
        cached = libc.cached_stat(path, follow=False)
        if cached.device == mount.device:
            return _witness(path, cached, os.path.join(mount.export, name), follow=False)
    return None


def _witness(link: str, cached: libc.CachedStat, path: str, follow: bool = True) -> Witness:
    try:
        handle, fileid = unwrap(libc.file_handle(link, follow))[:2]
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # as on version 4.0
            raise
        handle, fileid = b"", cached.inode
    times = cached.changed, cached.accessed, cached.is_outdated
    return Witness(handle, fileid, False, path, cached.owner, *times)


def open_files(proc: Path, devices: Collection[str]) -> dict[str, list[Witness]]:
    """Files that are in use on each device, in any mount namespace, those being written first."""
    found: dict[tuple[str, int], Witness] = {}
    namespace_of = cache(lambda process: holders.target_of(f"{process}/ns/mnt"))
    tables: dict[str, Mapping[str, list[mountinfo.Line]]] = {}  # by mount namespace and device

    # Most are the kernel's threads, which have no program.
    programs = [each for each in holders.processes(proc) if holders.target_of(f"{each}/exe")]
    for use in holders.uses(programs, map(holders.mark_of, devices)):
        with suppress(OSError):
            is_local = use.path.startswith(("/dev/", "/proc/", "/sys/"))
            if is_local or (cached := libc.cached_stat(use.link)).device not in devices:
                continue
            if (key := (cached.device, cached.inode)) not in found:
                if (namespace := namespace_of(use.process)) not in tables:
                    tables[namespace] = _table(use.process)
                path = _on_server(use.path, tables[namespace][cached.device])
                found[key] = _witness(use.link, cached, path)
            if use.is_writing():
                found[key] = found[key]._replace(writing=True)

    files: dict[str, list[Witness]] = {device: [] for device in devices}
    for (device, _), file in found.items():
        files[device].append(file)
    return {
        device: [file for file in some if file.writing]
        + [file for file in some if not file.writing][:_MOST_READERS]
        for device, some in files.items()
    }


def _table(process: str) -> Mapping[str, list[mountinfo.Line]]:
    """A process of our own namespace may have another root, which its links do not show."""
    ours = f"{os.path.dirname(process)}/self"
    is_ours = holders.target_of(f"{process}/ns/mnt") == holders.target_of(f"{ours}/ns/mnt")
    table = Path(ours if is_ours else process, "mountinfo")
    lines = defaultdict(list)
    for line in mountinfo.parse(os.fsdecode(table.read_bytes())):
        lines[line.device].append(line)
    return lines


def _on_server(target: str, table: Sequence[mountinfo.Line]) -> str:
    """A bind mount of a folder has that folder in its source."""
    for line in reversed(table):
        if is_beneath(f"{target}/", line.mountpoint):
            folder = mountinfo.split_source(line.source)[1].rstrip("/")
            return folder + target[len(line.mountpoint.rstrip("/")) :].rstrip("/") or "/"
    return ""
