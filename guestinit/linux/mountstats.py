"""`/proc/self/mountstats`. It is read several times a second, so each reader picks from a mount's
section only what it needs."""

import mmap
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

from guestinit.model import Writes
from guestinit.runtime.folders import unescape

# After the protocol come the source port, binds, connects, connect time and idle time.
_TRANSPORT = re.compile(rb"\txprt:\ttcp (?:[0-9]+ ){5}([0-9]+) ([0-9]+) ")
# A version 4 OPEN may make a file, and far more often only reads one.
_CHANGE = re.compile(
    rb" (?:WRITE|SETATTR|CREATE|MKDIR|SYMLINK|MKNOD|REMOVE|RMDIR|RENAME|LINK|SETACL"
    rb"|ALLOCATE|DEALLOCATE|ZERO_RANGE|CLONE|COPY|SETXATTR|REMOVEXATTR): ([0-9]+)"
)
_WRITES = re.compile(rb" WRITE: ([0-9]+)")
_WRITTEN = re.compile(rb"\tbytes:\t(?:[0-9]+ ){5}([0-9]+)")
_OPERATION = re.compile(rb"^\s*([A-Z_]+): ([0-9]+)(?: [0-9]+){7} ?([0-9]*)$", re.MULTILINE)


def sections(proc: Path) -> Iterator[tuple[str, bytes]]:
    """Those of NFS mounts, each with its mountpoint."""
    for section in (proc / "self/mountstats").read_bytes().split(b"\ndevice "):
        if (end := section.find(b" with fstype nfs")) >= 0:
            mountpoint = section[:end].partition(b" mounted on ")[2]
            yield unescape(os.fsdecode(mountpoint)), section


def transports(section: bytes) -> list[tuple[int, int]]:
    """Requests sent and replies received on each."""
    return [(int(sent), int(received)) for sent, received in _TRANSPORT.findall(section)]


def counters(proc: Path, mountpoints: Container[str]) -> list[tuple[int, int]]:
    """Those of these mounts' transports, which they may share."""
    found = {path: transports(each) for path, each in sections(proc) if path in mountpoints}
    return [pair for pairs in found.values() for pair in pairs]


def changes(section: bytes) -> int:
    """The calls that change a volume and have been answered."""
    return sum(map(int, _CHANGE.findall(section)))


def writes(section: bytes) -> Writes:
    """Without what the section does not tell."""
    calls, size = _WRITES.search(section), _WRITTEN.search(section)
    return Writes(int(calls[1]), int(size[1]) / mmap.PAGESIZE) if calls and size else Writes()


def commits_each_batch(section: bytes) -> bool:
    """With `write=eager` or `write=wait`, writes stay unstable until somebody syncs them."""
    return b",write=" not in section


def operations(section: bytes) -> dict[str, tuple[int, int]]:
    """How many of each were made, and how many of those failed, which older kernels do not say."""
    found = _OPERATION.findall(section)
    return {name.decode(): (int(made), int(failed or 0)) for name, made, failed in found}
