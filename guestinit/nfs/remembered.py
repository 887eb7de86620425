"""Holds a server to the times that the kernel remembers, for a mount that nobody was watching.

Each is one that the mount's own server gave. The kernel does not tell which of a file's were
committed, so only a person can say that an older one is due to a power cut. A version 4 write
under a delegation, or a change to a folder, brings no time back: the kernel then only knows that
its own is out of date. Where the times leave a doubt, only the same running server will do.
"""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Optional

from guestinit.model import ROOT_USER, Finding, Identity, Verdict, Witness
from guestinit.nfs.dialect import FILE, FOLDER, Attributes, Dialect
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError
from guestinit.nfs.search import Search
from guestinit.runtime.logs import span

Recall = Callable[[Collection[Witness], Collection[Witness]], Optional[Mapping[Witness, Witness]]]

_AT_ONCE = 128  # files that the kernel is asked about, and the rest of their page
_SEARCH, _SPOT_CHECK = 15, 3  # seconds: when the answer rests on it, and when it does not


class Memory(NamedTuple):
    """The kernel's, of one mount."""

    recall: Recall
    is_same_server: Callable[[Dialect], bool]
    is_same_disk: bool  # on the operator's word
    has_changed: bool  # this guest may have changed something through it
    has_forgotten: bool  # the kernel may have dropped some files from its cache
    has_notes: bool  # which speak for all but its last changes


def objection(export: Export, kernel: Identity, memory: Memory) -> Optional[Finding]:
    """To a server that has shown the volume's lineage, and a root that is no older."""
    files, dialect = kernel.witnesses, export.dialect
    is_vouched_for = memory.is_same_disk or memory.is_same_server(dialect)
    # To ask such a server about a delegated file would cost the guest its locks.
    has_written = memory.has_changed or any(file.writing for file in files)
    is_touchy = has_written and dialect.calls_back_for_times()
    shown = _shown(export, [file for file in files if not (is_touchy and file.writing)])
    closed = _Comparison(export, memory.recall)
    # The kernel takes no handles where it gives none, as on version 4.0.
    if kernel.root and not is_touchy and (has_written or not is_vouched_for):
        closed.run(_SPOT_CHECK if is_vouched_for or memory.has_notes else _SEARCH)
    shown |= closed.shown
    for file, there in shown.items():
        if there.changed < file.changed and (there.kind == FOLDER or not memory.is_same_disk):
            lag = span((file.changed - there.changed) / 1e9)
            detail = f"{_name(file)} is {lag} older there than this guest last saw it"
            return Finding(Verdict.BEHIND, detail)
    if is_vouched_for:
        return None
    top = {kernel.root: export.top()} if kernel.root else {}
    is_compared = not (is_touchy or closed.has_gap) if memory.has_notes else closed.is_whole
    if doubt := _doubt(kernel, memory, shown | top, is_compared):
        return Finding(Verdict.UNPROVEN, f"it could be an older copy: {doubt}")
    return None


def _doubt(
    kernel: Identity, memory: Memory, shown: Mapping[Witness, Attributes], is_compared: bool
) -> str:
    """Why a change could be missing there, though no time is older."""
    for file in kernel.witnesses:
        if file.writing and file not in shown:
            return f"{_name(file)} is open for writing, and its time there cannot be seen"
    # On version 3 every change brings its time back.
    for file, there in shown.items() if kernel.version == 4 else ():
        if _may_be_later(file, there, memory):
            return f"the kernel was not told when {_name(file)} last changed"
    if not is_compared:
        return "not all of the files that this guest has used and closed can be compared"
    if memory.has_notes or not memory.has_changed:
        return ""
    # A copy is of one moment, so a time that it shares answers for all earlier changes.
    shared = (file.changed for file, there in shown.items() if there.changed == file.changed)
    latest = max(shared, default=0)
    for file in (file for file in shown if file.changed > latest):
        return f"{_name(file)} has changed there since this guest saw it, which hides its past"
    if memory.has_forgotten:
        return "the kernel may have forgotten files that this guest changed"
    return ""


def _may_be_later(file: Witness, there: Attributes, memory: Memory) -> bool:
    """Whether this guest's last change to it may be later than the time that it has there."""
    if file.writing:
        return file.is_outdated is not False
    if memory.has_notes:
        return bool(file.is_outdated) and there.changed == file.changed
    return memory.has_changed if file.is_outdated is None else file.is_outdated


def _shown(export: Export, files: Sequence[Witness]) -> dict[Witness, Attributes]:
    """Without those that it lacks or hides."""
    handles = {file: file.handle for file in files if file.handle}
    for file in (file for file in files if not file.handle):
        if (path := export.within(file.path)) is not None:
            with suppress(RefusedError):
                handles[file] = export.handle_of(path, file.owner)
    found = export.present({handle: file.owner for file, handle in handles.items()})
    pairs = ((file, found.get(handle)) for file, handle in handles.items())
    return {file: there for file, there in pairs if there and there.fileid == file.fileid}


class _Comparison:
    """The kernel cannot list what it remembers, but can be asked about the server's handles. It
    keeps the folders above whatever it keeps, so no others need be listed."""

    def __init__(self, export: Export, recall: Recall) -> None:
        self.shown: dict[Witness, Attributes] = {}  # by the kernel's account of each
        self.has_gap = False
        self._export, self._recall, self._search = export, recall, Search(export)

    @property
    def is_whole(self) -> bool:
        return self._search.is_over and not self.has_gap

    def run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds

        def goes_on() -> bool:
            return not self._search.is_over and time.monotonic() < deadline

        while goes_on():
            entries: dict[Witness, Attributes] = {}
            while goes_on() and len(entries) < _AT_ONCE:
                try:
                    entries |= self._next_page()
                except RefusedError:
                    self.has_gap = True
            self._compare(entries)

    def _next_page(self) -> dict[Witness, Attributes]:
        export, found = self._export, {}
        for path, there in self._search.next_page().items():
            if there.kind in (FILE, FOLDER):
                handle = export.handle_of(path, ROOT_USER)
                found[Witness(handle, there.fileid, path=os.path.join(export.path, path))] = there
        return found

    def _compare(self, entries: Mapping[Witness, Attributes]) -> None:
        folders = {file for file, there in entries.items() if there.kind == FOLDER}
        known = self._recall(entries.keys() - folders, folders) if entries else {}
        self.has_gap |= known is None
        for file, cached in (known or {}).items():
            self.shown[cached] = entries[file]
            if path := self._export.within(file.path):
                self._search.enter(path, entries[file])


def _name(file: Witness) -> str:
    return ascii(file.path) if file.path else "an open file"
