"""Finds the processes that use a mount, reading nothing that a dead server could block."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guestinit.model import Holder, is_beneath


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


def holders(proc: Path, mountpoint: str) -> list[Holder]:
    pids = {
        pid
        for pid, process in processes(proc).items()
        for _, target in open_paths(process)
        if target == mountpoint or is_beneath(target, mountpoint)
    }
    found = []
    for pid in sorted(pids):
        # Not cmdline: reading that waits for a process that is stuck in a page fault.
        with suppress(OSError):
            command = (proc / str(pid) / "comm").read_bytes().decode(errors="replace").strip()
            found.append(Holder(pid, "".join(c if c.isprintable() else "?" for c in command)))
    return found
