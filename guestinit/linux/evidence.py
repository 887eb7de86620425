"""What the kernel knows of a mount's files, and gives up without asking the server."""

import errno
import math
import os
import struct
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from guestinit.errors import HungError
from guestinit.linux import holders, libc, mountinfo
from guestinit.linux.nfsfs import Superblock, Tables
from guestinit.model import Identity, Mount, Witness, ancestors, is_beneath
from guestinit.runtime import child

_MOST_READERS, _MOST_WRITERS = 8, 256
_WRAPPING = struct.Struct("=IIIH")  # fs/nfs/export.c: file id (high, low), type, handle size
_TIMEOUT, _NESTED_TIMEOUT = 10, 1
_FRESH_FOR = 0.5  # seconds in which volumes that move together share one search of /proc


class _Search(NamedTuple):
    files: Mapping[str, list[Witness]]  # by device
    roots: Mapping[tuple[str, str], Optional[Witness]]  # by mountpoint and device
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
            top = roots.get((mount.mountpoint, mount.device))
            if mount.mountpoint in nested:
                with suppress(HungError):
                    task = f"reaching {mount.mountpoint}"
                    top = child.call(partial(describe, mount), _NESTED_TIMEOUT, task)
            if block := superblocks.get(mount.device):
                opened = tuple(f for f in files[mount.device] if not top or f.fileid != top.fileid)
                root, changed = top if top and top.handle else None, top.changed if top else None
                identities[mount.device] = Identity(
                    block.version, block.fsid, root, changed, opened
                )
        return identities


def _search(proc: Path, tables: Tables) -> _Search:
    mounts, _, superblocks = tables
    # The way to a nested mount leads through another server, which may be the dead one.
    paths = {mount.mountpoint for mount in mounts}
    nested = {path for path in paths if not paths.isdisjoint(ancestors(path))}
    direct = (mount for mount in mounts if mount.mountpoint and mount.mountpoint not in nested)
    roots = {(mount.mountpoint, mount.device): describe(mount) for mount in direct}
    return _Search(open_files(proc, superblocks), roots, nested, superblocks)


def unwrap(kernel_handle: bytes) -> Witness:
    high, low, _, size = _WRAPPING.unpack_from(kernel_handle)
    return Witness(kernel_handle[_WRAPPING.size :][:size], high << 32 | low)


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
    return Witness(handle, fileid, False, path, cached.owner, cached.changed, cached.accessed)


def open_files(proc: Path, devices: Collection[str]) -> dict[str, list[Witness]]:
    """Files that are in use on each device, in any mount namespace, those being written first."""
    found: dict[tuple[str, int], Witness] = {}
    tables: dict[str, list[mountinfo.Line]] = {}  # by mount namespace

    def note(process: str, link: str, target: str, is_writing: Callable[[], bool]) -> None:
        with suppress(OSError):
            cached = libc.cached_stat(link)
            key = cached.device, cached.inode
            if cached.device not in devices:
                return
            if key not in found:
                if (namespace := holders.target_of(f"{process}/ns/mnt")) not in tables:
                    tables[namespace] = _table(process)
                path = _on_server(target, cached.device, tables[namespace])
                found[key] = _witness(link, cached, path)
            if is_writing():
                found[key] = found[key]._replace(writing=True)

    def note_mappings(process: str) -> list[None]:
        for file in holders.mappings(process, marks):
            if file.device in devices:
                note(process, file.link, file.path, partial(bool, file.writing))
        return []

    # Most are the kernel's threads, which have no program.
    programs = [
        each for each in holders.processes(proc).values() if holders.target_of(f"{each}/exe")
    ]
    for process, link, target in _links(programs):
        note(process, link, target, partial(_is_open_for_writing, link))
    marks = [b" %02x:%02x " % tuple(map(int, device.split(":"))) for device in devices]
    holders.unless_stuck(note_mappings, programs)

    files: dict[str, list[Witness]] = {device: [] for device in devices}
    for (device, _), file in found.copy().items():
        files[device].append(file)
    return {
        device: [file for file in some if file.writing][:_MOST_WRITERS]
        + [file for file in some if not file.writing][:_MOST_READERS]
        for device, some in files.items()
    }


def _is_open_for_writing(link: str) -> bool:
    """A descriptor's link has the permissions that the file was opened with."""
    return "/fd/" in link and bool(os.lstat(link).st_mode & 0o200)


def _table(process: str) -> list[mountinfo.Line]:
    """A process of our own namespace may have another root, which its links do not show."""
    ours = f"{os.path.dirname(process)}/self"
    is_ours = holders.target_of(f"{process}/ns/mnt") == holders.target_of(f"{ours}/ns/mnt")
    return mountinfo.parse(
        os.fsdecode(Path(ours if is_ours else process, "mountinfo").read_bytes())
    )


def _on_server(target: str, device: str, table: Sequence[mountinfo.Line]) -> str:
    """A bind mount of a folder has that folder in its source."""
    for line in reversed(table):
        if line.device == device and is_beneath(f"{target}/", line.mountpoint):
            rest = os.path.relpath(target, line.mountpoint)
            return os.path.normpath(os.path.join(mountinfo.split_source(line.source)[1], rest))
    return ""


def _links(programs: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Every descriptor that may be on NFS, and one link to each program and working directory."""
    shared = {}
    for process in programs:
        for link, target in holders.open_paths(process):
            if "/fd/" not in link:
                shared[target] = process, link, target
            elif not target.startswith(("/dev/", "/proc/", "/sys/")):
                yield process, link, target
    yield from shared.values()
