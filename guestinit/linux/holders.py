"""Finds the processes that use a mount, reading nothing that a dead server could block."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guestinit.model import Holder, is_beneath


def open_paths(proc: Path) -> Iterator[tuple[int, str, str]]:
    """Each process's id, with each of its links in /proc that names a file, and that name."""
    for pid in filter(str.isdigit, os.listdir(proc)):
        folder = f"{proc}/{pid}"
        links = [f"{folder}/cwd", f"{folder}/exe"]
        with suppress(OSError):
            links += [f"{folder}/fd/{number}" for number in os.listdir(f"{folder}/fd")]
        for link in links:
            try:
                target = os.readlink(link)
            except OSError:
                continue
            if target.startswith("/"):
                yield int(pid), link, target


def holders(proc: Path, mountpoint: str) -> list[Holder]:
    pids = {
        pid
        for pid, _, target in open_paths(proc)
        if target == mountpoint or is_beneath(target, mountpoint)
    }
    found = []
    for pid in sorted(pids):
        # Not cmdline: reading that waits for a process that is stuck in a page fault.
        with suppress(OSError):
            command = (proc / str(pid) / "comm").read_bytes().decode(errors="replace").strip()
            found.append(Holder(pid, "".join(c if c.isprintable() else "?" for c in command)))
    return found
