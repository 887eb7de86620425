"""Finds the files that processes use, and so the processes that use a mount."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from guestinit.errors import GuestinitError
from guestinit.model import Holder, is_beneath
from guestinit.runtime import child

T = TypeVar("T")

_MAPPING = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) (....) \S+ ([0-9a-f]+):([0-9a-f]+) \S+ +(/.*)")
_STUCK_AFTER = 0.3  # seconds


class Mapping(NamedTuple):
    link: str
    path: str
    device: str
    writing: bool


def processes(proc: Path) -> dict[int, str]:
    """Each one's folder, by its id."""
    return {int(pid): f"{proc}/{pid}" for pid in os.listdir(proc) if pid.isdigit()}


def target_of(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def open_paths(process: str) -> Iterator[tuple[str, str]]:
    """Each of its links that names a file, and that name."""
    links = [f"{process}/cwd", f"{process}/exe"]
    with suppress(OSError):
        links += [f"{process}/fd/{number}" for number in os.listdir(f"{process}/fd")]
    return ((link, target) for link in links if (target := target_of(link)).startswith("/"))


def mappings(process: str, marks: Iterable[bytes]) -> Iterator[Mapping]:
    """Its mapped files, if any of `marks` is in its map. For `unless_stuck`."""
    with open(f"{process}/maps", "rb", 0) as file:
        text = file.read()
    for start, end, access, major, minor, path in (
        _MAPPING.findall(text) if any(mark in text for mark in marks) else ()
    ):
        link = f"{process}/map_files/{int(start, 16):x}-{int(end, 16):x}"
        device = f"{int(major, 16)}:{int(minor, 16)}"
        yield Mapping(link, os.fsdecode(path), device, access[1::2] == b"ws")


def unless_stuck(look: Callable[[str], Iterable[T]], folders: Iterable[str]) -> list[T]:
    """What `look` finds in each process. Only for a child, whose exit ends the threads left over.

    A process's map cannot be read while one of its threads waits for a page from a dead server
    and another waits to change the map. That one must not hide the rest.
    """
    waiting, found = list(folders), list[T]()

    def work() -> None:
        while waiting:
            with suppress(OSError, IndexError):
                found.extend(look(waiting.pop()))

    while waiting:
        worker, left = threading.Thread(target=work, daemon=True), None
        worker.start()
        while worker.is_alive() and left != (left := len(waiting)):
            worker.join(_STUCK_AFTER)
    return found[:]


def find(proc: Path, mountpoint: str, timeout: float) -> list[Holder]:
    """Nobody, if they cannot be found in time."""
    try:
        task = f"finding the users of {mountpoint}"
        return child.call(partial(_holders, proc, mountpoint), timeout, task)
    except (GuestinitError, OSError):
        return []


def _holders(proc: Path, mountpoint: str) -> list[Holder]:
    def is_on_it(path: str) -> bool:
        return path == mountpoint or is_beneath(path, mountpoint)

    def if_mapping(process: str) -> list[str]:
        files = mappings(process, [os.fsencode(mountpoint)])
        return [process] if any(is_on_it(file.path) for file in files) else []

    everybody = processes(proc)
    mappers = set(unless_stuck(if_mapping, everybody.values()))
    pids = [
        pid
        for pid, process in everybody.items()
        if process in mappers or any(is_on_it(target) for _, target in open_paths(process))
    ]
    found = []
    for pid in sorted(pids):
        # Not cmdline: reading that waits for a process that is stuck in a page fault.
        with suppress(OSError):
            command = (proc / str(pid) / "comm").read_bytes().decode(errors="replace").strip()
            found.append(Holder(pid, "".join(c if c.isprintable() else "?" for c in command)))
    return found
