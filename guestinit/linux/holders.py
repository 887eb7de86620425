"""Finds the files that processes use, and so the processes that use a mount."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guestinit.errors import GuestinitError
from guestinit.model import Holder, is_beneath
from guestinit.runtime import child, jobs
from guestinit.runtime.store import read_text
from guestinit.runtime.terminal import printable

_MAPPING = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) (....) \S+ \S+ \S+ +(/.*)")
_STUCK_AFTER = 0.3  # seconds


class Use(NamedTuple):
    process: str  # its folder
    link: str
    path: str
    mapped_to_write: bool = False

    def is_writing(self) -> bool:
        """A descriptor's link has the permissions that the file was opened with."""
        return self.mapped_to_write or ("/fd/" in self.link and os.lstat(self.link)[0] & 0o200 > 0)


def processes(proc: Path) -> list[str]:
    return [f"{proc}/{pid}" for pid in os.listdir(proc) if pid.isdigit()]


def target_of(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def mark_of(device: str) -> bytes:
    """As a process's map shows it."""
    return b" %02x:%02x " % tuple(map(int, device.split(":")))


def uses(folders: list[str], marks: Iterable[bytes]) -> Iterator[Use]:
    """Each file that these processes have open, run, work in or map. A map is read through only
    if it holds one of `marks`. For a child, whose exit ends the threads that are left over."""
    for process in folders:
        links = [f"{process}/cwd", f"{process}/exe"]
        with suppress(OSError):
            links += [f"{process}/fd/{number}" for number in os.listdir(f"{process}/fd")]
        yield from (Use(process, k, path) for k in links if (path := target_of(k)).startswith("/"))

    # A map cannot be read while one of the process's threads waits for a page from a dead server
    # and another waits to change the map. That one must not hide the rest.
    waiting, found = folders[:], list[Use]()
    marked = re.compile(b"|".join(map(re.escape, marks)))

    def read_maps() -> None:
        while waiting:
            with suppress(OSError):
                found.extend(_mappings(waiting.pop(), marked))

    while waiting:
        reader, left = jobs.submit(read_maps), None
        while not reader.done() and left != (left := len(waiting)):
            futures.wait([reader], _STUCK_AFTER)
    yield from found[:]


def find(proc: Path, mountpoint: str, timeout: float) -> list[Holder]:
    """Nobody, if they cannot be found in time."""
    try:
        return child.call(f"finding the users of {mountpoint}", timeout, _holders, proc, mountpoint)
    except (GuestinitError, OSError):
        return []


def holder(process: Path) -> Holder:
    # Not cmdline: reading that waits for a process that is stuck in a page fault.
    return Holder(int(process.name), printable(read_text(process / "comm")))


def _mappings(process: str, marked: "re.Pattern[bytes]") -> Iterator[Use]:
    with open(f"{process}/maps", "rb", 0) as file:
        text = file.read()
    for start, end, access, path in _MAPPING.findall(text) if marked.search(text) else ():
        link = f"{process}/map_files/{int(start, 16):x}-{int(end, 16):x}"
        yield Use(process, link, os.fsdecode(path), access[1::2] == b"ws")


def _holders(proc: Path, mountpoint: str) -> list[Holder]:
    found = uses(processes(proc), [os.fsencode(mountpoint)])
    users = {Path(use.process) for use in found if is_beneath(f"{use.path}/", mountpoint)}
    return sorted(map(holder, users))
