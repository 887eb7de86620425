"""The locks that this guest's programs hold on NFS mounts, and whose they are."""

import math
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import evidence, holders, libc, mountinfo
from guestinit.model import ROOT_USER, Mount, User, listed
from guestinit.runtime import child
from guestinit.runtime.store import read_text
from guestinit.runtime.terminal import printable

# A line with an arrow after its number is only a request that waits.
_LOCK = re.compile(
    r"[0-9]: (POSIX|FLOCK|OFDLCK) .* (READ|WRITE) +(-?[0-9]+) "
    r"([0-9a-f]+):([0-9a-f]+):([0-9]+) ([0-9]+) "
)
_RECENT, _TIMEOUT = 3, 2  # seconds


class Lock(NamedTuple):
    device: str
    inode: int
    kind: str
    pid: int  # of the process that took it, which may have handed it on; -1 for OFDLCK
    start: int
    is_shared: bool


class LockedFile(NamedTuple):
    label: str  # the holder and the path
    is_local: bool = False  # its server never hears of the lock
    handle: bytes = b""
    owner: User = ROOT_USER


def parse(text: str) -> set[Lock]:
    """`/proc/locks`, or a descriptor's `fdinfo`."""
    return {
        Lock(f"{int(high, 16)}:{int(low, 16)}", int(inode), kind, int(pid), int(at), mode == "READ")
        for kind, mode, pid, high, low, inode, at in _LOCK.findall(text)
    }


class LockTable:
    def __init__(self, proc: Path) -> None:
        self._files: Mapping[Lock, LockedFile] = {}  # those found at the last look
        self._proc = proc
        self._seen: tuple[float, set[Lock]] = -math.inf, set()

    def held(self, mounts: Iterable[Mount]) -> set[Lock]:
        """With those that the kernel keeps to itself under a version 4 delegation."""
        return self._without_local(self._read(mounts))

    def lasting(self, mounts: Iterable[Mount]) -> set[Lock]:
        """A program whose locks come and go may be caught between two, so it is left out."""
        return self._also_seen(self.held(mounts))

    def look(self, mounts: Iterable[Mount]) -> set[Lock]:
        """For all the mounts that there are. Returns the locks that are lasting."""
        now = self._read(mounts)
        self._files = self.files(now)
        lasting, self._seen = self._also_seen(now), (time.monotonic(), now)
        return self._without_local(lasting)

    def files(self, locks: set[Lock]) -> dict[Lock, LockedFile]:
        """Without those that are released before they are found."""
        files = {lock: file for lock, file in self._files.items() if lock in locks}
        if new := locks - files.keys():
            with suppress(GuestinitError, OSError):
                files |= child.call("finding who holds locks", _TIMEOUT, _find, self._proc, new)
        return files

    def whose(self, locks: Iterable[Lock]) -> str:
        def label(lock: Lock) -> str:
            if file := self._files.get(lock):
                return file.label
            process = self._proc / str(lock.pid)
            return str(holders.holder(process)) if process.exists() else "an unknown process"

        return listed(sorted(set(map(label, locks))))

    def _read(self, mounts: Iterable[Mount]) -> set[Lock]:
        devices = {mount.device for mount in mounts if not mount.options.local_locks}
        found = parse(read_text(self._proc / "locks") if devices else "")
        return {lock for lock in found if lock.device in devices}

    def _also_seen(self, now: set[Lock]) -> set[Lock]:
        then, before = self._seen
        return now & before if time.monotonic() < then + _RECENT else now

    def _without_local(self, locks: set[Lock]) -> set[Lock]:
        return locks - {lock for lock, file in self._files.items() if file.is_local}


def _find(proc: Path, locks: Collection[Lock]) -> dict[Lock, LockedFile]:
    """Any process may hold a lock that belongs to an open file."""
    found: dict[Lock, LockedFile] = {}
    takers = sorted({f"{proc}/{lock.pid}" for lock in locks if lock.pid > 0})
    missing = {lock for lock in locks if lock.kind != "POSIX"}
    for process in (*takers, *holders.processes(proc)):
        if missing or process in takers:
            for lock, link in _locks_of(process):
                if lock in locks and lock not in found:
                    with suppress(OSError):
                        found[lock] = _describe(lock, process, link)
                    missing.discard(lock)
    return found


def _locks_of(process: str) -> Iterator[tuple[Lock, str]]:
    with suppress(OSError):
        for number in os.listdir(f"{process}/fd"):
            if holders.target_of(link := f"{process}/fd/{number}").startswith("/"):
                with suppress(OSError), open(f"{process}/fdinfo/{number}", "rb") as file:
                    yield from ((lock, link) for lock in parse(os.fsdecode(file.read())))


def _describe(lock: Lock, process: str, link: str) -> LockedFile:
    label = f"{holders.holder(Path(process))} on {printable(holders.target_of(link))}"
    kept_here = _kept_here(Path(process, "mountinfo").read_bytes()).get(lock.device)
    if kept_here == ("flock" if lock.kind == "FLOCK" else "posix") or _is_folder(link):
        return LockedFile(label, is_local=True)
    handle = b""
    with suppress(OSError):  # as on version 4.0
        handle = evidence.unwrap(libc.file_handle(link)).handle
    return LockedFile(label, False, handle, libc.cached_stat(link).owner)


@cache
def _kept_here(mount_table: bytes) -> dict[str, Optional[str]]:
    """By device. Most processes have the same table."""
    lines = mountinfo.parse(os.fsdecode(mount_table))
    return {line.device: line.options.get("local_lock") for line in lines}


def _is_folder(link: str) -> bool:
    try:
        os.close(os.open(link, os.O_PATH | os.O_DIRECTORY))
    except NotADirectoryError:
        return False
    return True
