"""Notices a request that waits from one look at the kernel's RPC counters to the next."""

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO, Optional

from guestinit.linux import mountinfo

# After the protocol come the source port, binds, connects, connect time and idle time.
_TRANSPORT = re.compile(rb"\txprt:\ttcp (?:[0-9]+ ){5}([0-9]+) ([0-9]+) ")

# A slow server may die with the request still waiting, so it is reported again. Not for ever,
# since a request that was sent twice is answered once, and so seems to wait for good.
_REPORTED_AFTER = (1, 4, 12)  # looks
_QUIET_AFTER, _IDLE_AFTER, _ASLEEP_AFTER = 4, 20, 40

Counters = dict[bytes, list[tuple[int, int]]]


def parse_counters(mountstats: BinaryIO) -> Counters:
    """Requests sent and replies received on each transport, by mountpoint as the kernel spells
    it in `/proc/self/mountstats`."""
    counters = {}
    for section in _sections(mountstats):
        if transports := _TRANSPORT.findall(section):
            mountpoint = section.partition(b" mounted on ")[2].partition(b" ")[0]
            counters[mountpoint] = [(int(sent), int(received)) for sent, received in transports]
    return counters


def _sections(mountstats: BinaryIO) -> Iterator[bytes]:
    """A few at a time, since hundreds of mounts fill a megabyte."""
    last = b""
    while block := mountstats.read(1 << 15):
        *whole, last = (last + block).split(b"\ndevice ")
        yield from whole
    yield last


def _path(mountpoint: bytes) -> str:
    return mountinfo.unescape(os.fsdecode(mountpoint))


def _head(path: str) -> bytes:
    try:
        with open(path, "rb", 0) as file:
            return file.read(128)
    except OSError:
        return b""


class Stalls:
    def __init__(self, proc: Path) -> None:
        self._mountstats = proc / "self/mountstats"
        self._totals = f"{proc}/net/rpc/nfs"
        self._at_rest: Optional[bytes] = None  # the totals, once the counters have stood still
        self._quiet_looks = 0
        self._before: Counters = {}
        self._waiting: dict[tuple[bytes, int, int], int] = {}  # for how many looks

    def interval(self) -> float:
        """Seconds until the next look. Waking up is most of what an idle daemon costs."""
        if self._quiet_looks > _ASLEEP_AFTER:
            return 2
        return 1 if self._quiet_looks > _IDLE_AFTER else 0.25

    def look(self) -> set[str]:
        """The mountpoints that have stalled, and whose servers should be asked."""
        # The totals grow with every call that is begun, and cost far less to read.
        totals = _head(self._totals)
        if totals and totals == self._at_rest:
            self._quiet_looks += 1
            return set()
        was_quiet, self._quiet_looks = self._quiet_looks >= _QUIET_AFTER, 0
        counters = self._read()
        waiting = {
            (mountpoint, sent, received)
            for mountpoint, transports in counters.items()
            for (sent, received), before in zip(transports, self._before.get(mountpoint, ()))
            if sent > received == before[1]
        }
        self._waiting = {key: self._waiting.get(key, 0) + 1 for key in waiting}
        is_watching = any(looks < _REPORTED_AFTER[-1] for looks in self._waiting.values())
        self._at_rest = totals if counters == self._before and not is_watching else None
        due = [key[0] for key, looks in self._waiting.items() if looks in _REPORTED_AFTER]
        # A call that was begun and not sent is waiting for a connection, and any mount's may be
        # the one. Only after a quiet spell, since a container's own mounts add to the totals too.
        if was_quiet and counters == self._before:
            due = list(counters)
        self._before = counters
        return set(map(_path, due))

    def counters(self, mountpoints: Container[str]) -> list[tuple[int, int]]:
        """Those of these mounts' transports, which they may share. Any thread may ask."""
        found = self._read()
        return [pair for key, pairs in found.items() if _path(key) in mountpoints for pair in pairs]

    def _read(self) -> Counters:
        with self._mountstats.open("rb") as mountstats:
            return parse_counters(mountstats)
