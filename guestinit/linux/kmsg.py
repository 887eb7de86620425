"""The kernel's log, which is the only place where it tells that it could not get a lock back."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Optional

# Only the kernel writes with a priority below 8. Linux 5 does not name the server.
_LINE = re.compile(
    rb"[0-7],([0-9]+),([0-9]+),[^;]*;(?:NFS: (.*): lost [0-9]+ locks"
    rb"|NFS: .*: Lock reclaim failed|lockd: failed to reclaim lock for pid ([0-9]+))"
)


class Complaint(NamedTuple):
    number: int  # of the line
    time: float  # seconds since boot
    host: str = ""  # version 4 names the server, as the mount did
    pid: int = 0  # version 3 names the holder


def parse(line: bytes) -> Optional[Complaint]:
    if not (match := _LINE.match(line)):
        return None
    number, microseconds, host, pid = match.groups(b"")
    return Complaint(int(number), int(microseconds) / 1e6, os.fsdecode(host), int(pid or 0))


class KernelLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: Optional[int] = None

    def complaints(self) -> Iterator[Complaint]:
        """Those since the last call, and at first all that the kernel still has."""
        while True:
            try:
                if self._descriptor is None:
                    self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                if not (lines := os.read(self._descriptor, 8192)):
                    return
            except BrokenPipeError:  # some were overwritten
                continue
            except OSError:
                return
            yield from filter(None, map(parse, lines.splitlines()))
