"""Holds a server to the changes that have no stable receipt.

Receipts fall behind on a guest that is overloaded, and stop while the daemon does. The kernel's
count still shows until when the volume was being changed, so a server that has it all must show a
change from about then.
"""

import heapq
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional, Union

from guestinit.model import Coverage, Receipt, Tally, Witness
from guestinit.nfs import receipts
from guestinit.nfs.export import Export

_WINDOW = 1.5  # seconds by which receipts may trail
_LIKELIEST = 2  # receipts that are asked about before all the others
_BULK = 8  # pages in a write, from which a commit can be long in coming


class Arrears(NamedTuple):
    covered: Coverage
    tally: Tally  # with the count of pages that are unstable now
    receipts: Sequence[Receipt]  # of any mount of the file system

    @property
    def seconds(self) -> float:
        """For how long the uncovered changes went on. The kernel would send unstable ones again."""
        earlier, later = self.covered.tally, self.tally
        if later.changes == earlier.changes:
            return 0
        calls = later.writes.calls - earlier.writes.calls
        pages = later.writes.pages - earlier.writes.pages
        is_bulk = earlier.at and 0 < _BULK * calls <= pages
        held = min(later.writes.unstable / pages, 1) if is_bulk else 0
        return (later.at - earlier.at) * (1 - held)

    def due(self) -> Optional[int]:
        """The ctime that a server must have reached, unless the receipts are enough."""
        if self.seconds <= _WINDOW:
            return None
        ago = time.monotonic() - (self.covered.tally.at + self.seconds - _WINDOW)
        return time.time_ns() - int(ago * 1e9) + self.covered.lead


def are_met(export: Export, arrears: Arrears, open_files: Sequence[Witness]) -> bool:
    if (due := arrears.due()) is None:
        return True

    def has_any(files: Iterable[Union[Receipt, Witness]]) -> bool:
        found = export.present({file.handle: file.owner for file in files if file.handle})
        return any(there.changed >= due for there in found.values())

    likeliest = heapq.nlargest(_LIKELIEST, arrears.receipts, key=lambda each: each.changed)
    if has_any(likeliest) or has_any([*arrears.receipts, *(f for f in open_files if f.writing)]):
        return True
    found = receipts.renew(export, (), receipts.FAR, open_files)
    return any(each.changed >= due for each in found)
