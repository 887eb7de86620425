"""Notices a request that waits from one look at the kernel's RPC counters to the next."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Optional

from guestinit.linux import mountinfo

# After the protocol come the source port, binds, connects, connect time and idle time.
_TRANSPORT = re.compile(rb"\txprt:\ttcp (?:[0-9]+ ){5}([0-9]+) ([0-9]+) ")

Counters = dict[bytes, list[tuple[int, int]]]


def parse_counters(mountstats: bytes) -> Counters:
    """Requests sent and replies received on each transport, by mountpoint as the kernel spells
    it in `/proc/self/mountstats`."""
    counters = {}
    for section in mountstats.split(b"\ndevice "):
        if transports := _TRANSPORT.findall(section):
            mountpoint = section.partition(b" mounted on ")[2].partition(b" ")[0]
            counters[mountpoint] = [(int(sent), int(received)) for sent, received in transports]
    return counters


class Stalls:
    def __init__(self, proc: Path) -> None:
        self._mountstats = proc / "self/mountstats"
        self._totals = str(proc / "net/rpc/nfs")
        self._at_rest: Optional[bytes] = None  # the totals, once the counters have stood still
        self._before: Counters = {}
        self._reported: set[tuple[bytes, int, int]] = set()

    @property
    def interval(self) -> float:
        """Seconds between looks: fewer while calls are being made."""
        return 0.5 if self._at_rest else 0.25

    def look(self) -> set[str]:
        """The mountpoints that have stalled since the last look."""
        # The totals grow with every call that is begun, and cost far less to read.
        totals = self._read_totals()
        if totals and totals == self._at_rest:
            return set()
        counters = parse_counters(self._mountstats.read_bytes())
        self._at_rest = totals if counters == self._before else None
        # A request that was sent twice is answered once, so a gap can stay for good. Each is
        # reported once, and costs one probe.
        waiting = {
            (mountpoint, sent, received)
            for mountpoint, transports in counters.items()
            for (sent, received), before in zip(transports, self._before.get(mountpoint, ()))
            if sent > received == before[1]
        }
        news = waiting - self._reported
        self._before, self._reported = counters, waiting
        return {mountinfo.unescape(os.fsdecode(mountpoint)) for mountpoint, _, _ in news}

    def _read_totals(self) -> Optional[bytes]:
        with suppress(OSError):
            descriptor = os.open(self._totals, os.O_RDONLY)
            try:
                return os.read(descriptor, 128)  # they come first
            finally:
                os.close(descriptor)
        return None
