"""Lists an export's folders a page at a time, where a late change is likeliest to be."""

import heapq
import os
from collections.abc import Sequence

from guestinit.model import ROOT_USER
from guestinit.nfs.dialect import FIRST_PAGE, FOLDER, Attributes
from guestinit.nfs.export import Export


class Search:
    """The folders that it is given come first, and then those that changed last. Later pages come
    last, since a large folder must not use up the search. Paths are beneath the root."""

    def __init__(self, export: Export, first: Sequence[str] = ()) -> None:
        self.folder = ""  # that was listed last
        self._export = export
        self._waiting = [(-1, rank, path, FIRST_PAGE) for rank, path in enumerate(first or [""])]
        self._entered = {*(first or [""])}

    @property
    def is_over(self) -> bool:
        return not self._waiting

    def next_page(self) -> dict[str, Attributes]:
        """A folder that raises is not tried again."""
        pages, rank, self.folder, page = heapq.heappop(self._waiting)
        listing = self._export.listing(self._export.handle_of(self.folder, ROOT_USER), page)
        if listing.more:
            heapq.heappush(self._waiting, (max(pages, 0) + 1, rank, self.folder, listing.more))
        entries = listing.entries.items()
        return {os.path.join(self.folder, os.fsdecode(name)): entry for name, entry in entries}

    def enter(self, path: str, entry: Attributes) -> None:
        """Has it listed in its turn, if it is a folder."""
        if entry.kind == FOLDER and path not in self._entered:
            self._entered.add(path)
            heapq.heappush(self._waiting, (0, -entry.changed, path, FIRST_PAGE))
