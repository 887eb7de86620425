"""Holds a server to the times that the kernel remembers, for a mount that nobody was watching.

Each is one that the mount's own server gave. The kernel does not tell which of a file's were
committed, so only a person can say that an older one is due to a power cut. A version 4 write
under a delegation, or a change to a folder, brings no time back: the kernel then only knows that
its own is out of date.
"""

import heapq
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Optional

from guestinit.model import ROOT_USER, Finding, Identity, Verdict, Witness
from guestinit.nfs.dialect import FILE, FIRST_PAGE, FOLDER, Attributes
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError
from guestinit.runtime.logs import span

Recall = Callable[[Collection[Witness], Collection[Witness]], Optional[Mapping[Witness, Witness]]]

_MOST_PAGES, _MOST_OF_A_KIND = 128, 128
_LONGEST_WALK = 3  # seconds


def objection(
    export: Export,
    kernel: Identity,
    recall: Optional[Recall],
    is_same_disk: bool,
    has_our_client: Callable[[], bool],
) -> Optional[Finding]:
    """To a server that has shown the volume's lineage, and a root that is no older."""
    files = kernel.witnesses
    # To ask such a server about a delegated file would cost the guest its locks.
    has_written = recall or any(file.writing for file in files)
    is_touchy = has_written and export.dialect.calls_back_for_times()
    shown = _shown(export, [file for file in files if not (is_touchy and file.writing)])
    closed = _closed(export, recall) if recall and not is_touchy else None
    shown |= closed or {}
    for file, there in shown.items():
        if there.changed < file.changed and (there.kind == FOLDER or not is_same_disk):
            lag = span((file.changed - there.changed) / 1e9)
            detail = f"{_name(file)} is {lag} older there than this guest last saw it"
            return Finding(Verdict.BEHIND, detail)
    doubt = _doubt(export, kernel, shown)
    if recall and closed is None:
        doubt = doubt or "the files that this guest has changed and closed cannot be compared"
    if doubt and not (is_same_disk or has_our_client()):
        return Finding(Verdict.UNPROVEN, f"it could be an older copy: {doubt}")
    return None


def _doubt(export: Export, kernel: Identity, shown: dict[Witness, Attributes]) -> str:
    """On version 3 every change brings its time back."""
    for file in (file for file in kernel.witnesses if file.writing):
        if file not in shown:
            return f"{_name(file)} is open for writing, and its time there cannot be seen"
        if kernel.version == 4 and file.is_outdated is not False:
            return f"the kernel was not told when {_name(file)} was last written"
    top = {kernel.root: export.top()} if kernel.root else {}
    for file, there in (top | shown).items():
        if kernel.version == 4 and file.is_outdated and there.changed == file.changed:
            return f"{_name(file)} seems to have changed, and has not there"
    return ""


def _shown(export: Export, files: Sequence[Witness]) -> dict[Witness, Attributes]:
    """Without those that it lacks or hides."""
    handles = {file: file.handle for file in files if file.handle}
    for file in (file for file in files if not file.handle):
        if (path := export.within(file.path)) is not None:
            with suppress(RefusedError):
                *_, handles[file] = export.walk(path, file.owner)
    found = export.present({handle: file.owner for file, handle in handles.items()})
    pairs = ((file, found.get(handle)) for file, handle in handles.items())
    return {file: there for file, there in pairs if there and there.fileid == file.fileid}


def _closed(export: Export, recall: Recall) -> Optional[dict[Witness, Attributes]]:
    """The kernel cannot list what it remembers, but can be asked about the server's handles. What
    changed last before a copy was made is the likeliest to have changed again."""
    entries = sorted(_listed(export).items(), key=lambda entry: -entry[1].changed)
    asked: dict[int, dict[Witness, Attributes]] = {FILE: {}, FOLDER: {}}
    for path, there in entries:
        if there.kind in asked and len(asked[there.kind]) < _MOST_OF_A_KIND:
            with suppress(RefusedError):
                *_, handle = export.walk(path, ROOT_USER)
                file = Witness(handle, there.fileid, path=os.path.join(export.path, path))
                asked[there.kind][file] = there
    shown = asked[FILE] | asked[FOLDER]
    known = recall(asked[FILE], asked[FOLDER]) if shown else {}
    return None if known is None else {cached: shown[file] for file, cached in known.items()}


def _listed(export: Export) -> dict[str, Attributes]:
    """The folders that changed last come first, and a large one's later pages last."""
    found: dict[str, Attributes] = {}
    waiting, deadline = [(0, 0, "", FIRST_PAGE)], time.monotonic() + _LONGEST_WALK
    for _ in range(_MOST_PAGES):
        if not waiting or time.monotonic() > deadline:
            break
        pages, rank, folder, page = heapq.heappop(waiting)
        with suppress(RefusedError):
            *_, handle = export.walk(folder, ROOT_USER)
            listing = export.listing(handle, page)
            if listing.more:
                heapq.heappush(waiting, (pages + 1, rank, folder, listing.more))
            for name, entry in listing.entries.items():
                path = os.path.join(folder, os.fsdecode(name))
                found[path] = entry
                if entry.kind == FOLDER:
                    heapq.heappush(waiting, (0, -entry.changed, path, FIRST_PAGE))
    return found


def _name(file: Witness) -> str:
    return ascii(file.path) if file.path else "an open file"
