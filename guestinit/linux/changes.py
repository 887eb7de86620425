"""The kernel's counts of the calls that change a volume, over all mounts."""

import re
from collections.abc import Sequence
from pathlib import Path

from guestinit.linux import mountstats
from guestinit.linux.repoint import sunrpc
from guestinit.model import Mount
from guestinit.runtime.store import read_text

# The calls that do no harm if they are carried out late, by their place in /proc/net/rpc/nfs.
_HARMLESS = {
    "proc3": {0, 1, 3, 4, 5, 6, 16, 17, 18, 19, 20, 21},
    "proc4": {0, 1, 3, *range(5, 9), *range(10, 21), *range(26, 33), *range(34, 55)},
}


def unstable(vmstat: str) -> int:
    """From Linux 5.8 uncommitted pages count as being written back."""
    return sum(map(int, re.findall(r"^nr_(?:writeback|unstable) ([0-9]+)", vmstat, re.MULTILINE)))


def begun(totals: str) -> int:
    """Over all mounts, since the kernel keeps no such count for each."""
    rows = (line.split() for line in totals.splitlines())
    return sum(
        int(count)
        for name, _, *counts in (row for row in rows if row and row[0] in _HARMLESS)
        for place, count in enumerate(counts)
        if place not in _HARMLESS[name]
    )


class Changes:
    def __init__(self, root: Path) -> None:
        self._root, self._queues = root, sunrpc.Queues(root / sunrpc.SWITCHES)
        self._calm: dict[str, int] = {}  # by address: the changes begun when it last owed nothing

    def is_any_unanswered(self, mounts: Sequence[Mount]) -> bool:
        """Not if their server owes no reply, or no change was begun since it last owed none."""
        if not mounts:
            return False
        totals, address = read_text(self._root / "proc/net/rpc/nfs"), mounts[0].address
        if self.is_calm(mounts):
            self._calm[address] = begun(totals)
            return False
        return not totals or self._calm.get(address) != begun(totals)

    def is_calm(self, mounts: Sequence[Mount]) -> bool:
        believed = {address for mount in mounts for address in (mount.address, mount.first_address)}
        if (calls := self._queues.under_way(believed)) is not None:
            return calls == 0
        counters = mountstats.counters(self._root / "proc", {mount.mountpoint for mount in mounts})
        return bool(counters) and all(sent == received for sent, received in counters)
