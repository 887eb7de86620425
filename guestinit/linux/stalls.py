"""Notices a request of the kernel's that waits: for its reply, or even for an acknowledgement."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.linux import mountstats, sockets
from guestinit.model import OVERDUE, Mount, Tally
from guestinit.nfs.ports import probe_ports
from guestinit.runtime import routes
from guestinit.runtime.store import read_text

# A slow server may die with the request still waiting, so it is reported again. Not for ever,
# since a request that was sent twice is answered once, and so seems to wait for good.
_REPORTED_AFTER = (1, 4, 12)  # looks
_QUIET_AFTER, _IDLE_AFTER = 4, 20

Counters = dict[str, list[tuple[int, int]]]  # of each transport, by mountpoint


class _Wait(NamedTuple):
    """For an acknowledgement."""

    began: float
    left: float = 0  # seconds until it is overdue


def _awaiting(mounts: Sequence[Mount]) -> Iterator[tuple[sockets.Connection, sockets.Timing]]:
    with suppress(OSError):  # a kernel without sock_diag
        for family, port in {(routes.family(mount.address), mount.port) for mount in mounts}:
            found = sockets.awaiting_acknowledgement(family, port)
            yield from (each for each in found if each[0].source_port not in probe_ports())


def _overdue(waits: Mapping[sockets.Connection, _Wait]) -> set[str]:
    return {connection.destination for connection, wait in waits.items() if wait.left <= 0}


class Stalls:
    def __init__(self, proc: Path) -> None:
        self.tallies: Mapping[str, Tally] = {}  # by mountpoint, as of the look that saw them rise
        self._proc = proc
        self._at_rest: Optional[str] = None  # the totals, once the counters have stood still
        self._quiet_looks = 0
        self._before: Counters = {}
        self._waiting: dict[tuple[str, int, int], int] = {}  # for how many looks
        self._waits: dict[sockets.Connection, _Wait] = {}

    def interval(self) -> float:
        """Seconds until the next look. Waking up is most of what an idle daemon costs."""
        if self._quiet_looks > _IDLE_AFTER:  # no slower, since a change has no receipt until a look
            return 0.5
        return min([0.25, *(wait.left for wait in self._waits.values() if wait.left > 0)])

    def look(self) -> set[str]:
        """The mountpoints that have stalled, and whose servers should be asked."""
        # The totals grow with every call that is begun, and cost far less to read.
        totals = read_text(self._proc / "net/rpc/nfs")
        if totals and totals == self._at_rest:
            self._quiet_looks += 1
            return set()
        was_quiet, self._quiet_looks = self._quiet_looks >= _QUIET_AFTER, 0
        counters, self.tallies = self._read()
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
        return set(due)

    def unheard(self, mounts: Sequence[Mount]) -> set[str]:
        """After a look: the servers whose hosts have just failed to acknowledge a mount's call.
        One that is only slow acknowledges it."""
        now, before, self._waits = time.monotonic(), self._waits, {}
        is_at_rest = self._quiet_looks and all(wait.left <= 0 for wait in before.values())
        for connection, timing in () if is_at_rest else _awaiting(mounts):
            # TCP tells when it last sent, and that may have been the same packet again.
            began = min(before.get(connection, _Wait(now)).began, now - timing.since_sent)
            began = max(began, now - timing.since_heard)
            self._waits[connection] = _Wait(began, began + OVERDUE + 2 * timing.round_trip - now)
        new = _overdue(self._waits) - _overdue(before)
        # The socket of a mount that is redirected shows its first address.
        return {m.address for m in mounts if m.address in new or m.first_address in new}

    def expect_a_connection(self) -> None:
        """No counter would show one that is being made for an old call. Any thread may tell."""
        self._at_rest = None

    def tally(self, mountpoint: str) -> Tally:
        """Any thread may ask, even before the first look."""
        return (self.tallies or self._read()[1]).get(mountpoint, Tally())

    def _read(self) -> tuple[Counters, dict[str, Tally]]:
        counters, tallies = {}, {}
        for path, section in mountstats.sections(self._proc):
            if transports := mountstats.transports(section):
                tally = self.tallies.get(path, Tally())
                if (changes := mountstats.changes(section)) != tally.changes:
                    tally = Tally(changes, time.monotonic(), mountstats.writes(section))
                counters[path], tallies[path] = transports, tally
        return counters, tallies
