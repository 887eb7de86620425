"""Decides whether a server holds the volume that we know. docs/architecture.md gives the reasons.

Two volumes can share an export path, an fsid, a root handle, file names and inode numbers. Short
of being copies, they share no handle with a random part, and no time to the nanosecond. A copy
shares those too, and is known by a change time that has gone back.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Optional

from guestinit.model import Finding, Identity, Verdict, Witness
from guestinit.nfs.dialect import Dialect, GoneError, NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.handles import has_random_id
from guestinit.nfs.rpc import RefusedError
from guestinit.runtime.logs import span

Cached = Callable[[str], Optional[Witness]]  # what the kernel remembers of a name in the root
Shown = set[tuple[bytes, int]]  # the handles and ids of open files that a server has just shown

_AGAIN = 2


class _Sighting(Enum):
    KNOWN = auto()
    MISSING = auto()
    ALIKE = auto()  # there, with a handle that proves nothing and none of its times
    UNCLEAR = auto()  # replaced, or out of our reach


class Proof:
    """One server's answers, weighed against what the kernel holds and what we noted earlier."""

    def __init__(
        self,
        dialect: Dialect,
        path: str,
        kernel: Optional[Identity] = None,
        notes: Optional[Identity] = None,
        moving: bool = True,  # False at the address that the mount is using
        shown: Optional[Shown] = None,  # which this adds to
    ) -> None:
        self._kernel, self._moving, self._shown = kernel, moving, set() if shown is None else shown
        self.notes = None if kernel and notes and self._are_of_two_mounts(kernel, notes) else notes
        self._known = [each for each in (kernel, self.notes) if each]
        self._receipts = self.notes.receipts if self.notes else ()
        self._root = next((each.root for each in self._known if each.root), None)
        self.export = Export(dialect, path, self._root)
        self._sightings: dict[Witness, _Sighting] = {}

    def judge(self, is_same_server: bool = False, cached: Optional[Cached] = None) -> Finding:
        """Asks in turn: has it our root? Is it our volume, or a copy? Does it lack anything stable?

        The server that we were talking to has lost nothing, so it is spared the last question.
        """
        if objection := self._objection_to_root():
            return objection
        lineage = self._by_its_files() or self._by_its_root(cached)
        if is_same_server or not lineage.verdict.is_acceptable:
            return lineage._replace(is_same_server=is_same_server)
        return self._by_its_age(lineage)

    def _are_of_two_mounts(self, kernel: Identity, notes: Identity) -> bool:
        if kernel.version != notes.version:
            return True
        if kernel.root and notes.root:
            return kernel.root.handle != notes.root.handle
        # Somebody may have mounted another volume by hand, and version 4 promises to keep its fsid.
        return not self._moving and kernel.version == 4 and kernel.fsid != notes.fsid

    def _objection_to_root(self) -> Optional[Finding]:
        root = self._root
        try:
            if root and self.export.top().fileid != root.fileid and not has_random_id(root.handle):
                return Finding(Verdict.DIFFERENT, "its root directory is another")
        except GoneError:
            detail = "it does not know the volume's root directory"
            return Finding(Verdict.DIFFERENT, detail, lacks_root=True)
        return None

    def _by_its_files(self) -> Optional[Finding]:
        """None if they say nothing either way."""
        proven = self._sight()
        # A copy that lags would lose a writer's unwritten data. Where the mount already is, that no
        # longer matters.
        for writer in (witness for witness in self._missing() if witness.writing):
            is_stranger = writer.handle and not proven
            if is_stranger or ((self._moving or not proven) and _predates(self.export, writer)):
                verdict = Verdict.BEHIND if proven else Verdict.DIFFERENT
                return Finding(verdict, "it does not know a file that is open for writing")
        return Finding(Verdict.SAME) if proven else None

    def _sight(self) -> bool:
        """Looks for files until one proves the volume and, before a move, for every writer's."""
        witnesses = [*self._unshown(), *(self.notes.witnesses if self.notes else ())]
        for each in (each for each in self._receipts if each.path):
            witnesses += [Witness(each.handle, each.fileid, owner=each.owner, changed=each.changed)]
        writers = [each for each in witnesses if self._moving and each.writing]
        self._sightings = seen = _sight_together(self.export, writers)
        self._shown.update(witness[:2] for witness in seen)
        proven = _Sighting.KNOWN in seen.values()
        proven |= bool(self._root and has_random_id(self._root.handle))
        # Handles first: they cost one call each, and need no times.
        for witness in sorted(witnesses, key=lambda witness: not has_random_id(witness.handle)):
            if not proven or (self._moving and witness.writing and witness not in seen):
                seen[witness] = _look_for(self.export, witness, to_prove=not proven)
                proven |= seen[witness] is _Sighting.KNOWN
        return proven

    def _unshown(self) -> list[Witness]:
        """Mounts of one file system have the same open files. A few are enough for the proof."""
        files = self._kernel.witnesses if self._kernel else ()
        again = itertools.islice((file for file in files if file[:2] in self._shown), _AGAIN)
        return [*again, *(file for file in files if file[:2] not in self._shown)]

    def _missing(self) -> set[Witness]:
        return {witness for witness, seen in self._sightings.items() if seen is _Sighting.MISSING}

    def _by_its_root(self, cached: Optional[Cached]) -> Finding:
        export, known, notes, missing = self.export, self._known, self.notes, self._missing()
        changed = export.top().changed
        lacks_all = notes and notes.witnesses and missing.issuperset(notes.witnesses)
        if notes and lacks_all and changed <= (notes.changed or 0):
            return Finding(Verdict.DIFFERENT, "it knows none of the volume's files")
        # If we emptied the volume ourselves, the kernel knows better than the notes.
        lacks_some = known and not missing.isdisjoint(known[0].witnesses)
        if export.path and not lacks_some and any(_agree(changed, each.changed) for each in known):
            return Finding(Verdict.SAME)
        if cached and _knows_a_cached_file(export, cached):
            # The kernel will forget it, perhaps before the volume is free to be remounted.
            return Finding(Verdict.SAME, identity=export.survey())
        has_any = any(each.witnesses for each in known)
        files = (
            "it shows none of the files that we know" if has_any else "we know none of its files"
        )
        root = "has no random id" if self._root else "was never noted"
        doubt = f"nothing shows that it is the same volume: {files}, and its root handle {root}"
        return Finding(Verdict.UNPROVEN, doubt)

    def _by_its_age(self, lineage: Finding) -> Finding:
        lag = self._lag()
        if lineage.verdict is Verdict.SAME:
            return Finding(Verdict.BEHIND, lag) if lag else lineage
        if lag:
            return Finding(
                Verdict.DIFFERENT, "it lacks the volume's latest changes, and is no copy"
            )
        # Elsewhere a doubt is enough to keep a mount away. At its own address it is not.
        if not self._moving and _Sighting.ALIKE in self._sightings.values():
            return Finding(Verdict.DIFFERENT, "its files have the names of ours, and other times")
        return lineage

    def _lag(self) -> str:
        """How far it is behind what this guest was told is stable, or "" if it is not."""
        export, kernel = self.export, self._kernel
        receipts = [each for each in self._receipts if each.stable]
        found = export.present({each.handle: each.owner for each in receipts})
        times, is_behind = [], False
        for each in receipts:
            if (there := found.get(each.handle)) and there.fileid == each.fileid:
                times.append((each.stable, there.changed))
                is_behind |= each.is_undone_by(there.changed)
        # On version 4 the kernel's time for the root may be one that the receipts have seen pass.
        passed = max((each.latest for each in receipts if not each.path), default=0)
        if kernel and kernel.changed and kernel.changed > passed and (kernel.root or export.path):
            times.append((kernel.changed, export.top().changed))
            is_behind |= export.top().changed < kernel.changed
        if not is_behind:
            return ""
        told, shown = map(max, zip(*times))
        if shown >= told:
            return "it lacks a change that this guest was told is stable, and has others of its own"
        return f"its last change is {span((told - shown) / 1e9)} older than the volume's"


def _sight_together(export: Export, witnesses: Sequence[Witness]) -> dict[Witness, _Sighting]:
    """Those that it leaves out must be looked for."""
    asked = [each for each in witnesses if _goes_by_handle(export, each)]
    found = export.attributes_of([each.handle for each in asked], times=False)
    return {
        each: _Sighting.KNOWN if has_random_id(each.handle) else _Sighting.UNCLEAR
        for each in asked
        if each.handle in found and found[each.handle].fileid == each.fileid
    }


def _look_for(export: Export, witness: Witness, to_prove: bool = True) -> _Sighting:
    try:
        if by_handle := _goes_by_handle(export, witness):
            handle = witness.handle
        elif (path := export.within(witness.path)) is not None:
            handle = export.handle_of(path, witness.owner)
        else:
            return _Sighting.UNCLEAR
        is_ours = export.attributes(handle, witness.owner).fileid == witness.fileid
        if by_handle and has_random_id(handle):
            # sdc-nfs's handle stands for a path, and so for whatever was renamed over it.
            return _Sighting.KNOWN if is_ours else _Sighting.UNCLEAR
        if not (is_ours or by_handle):
            return _Sighting.MISSING
        # Volumes that were filled alike have the same inode numbers.
        if to_prove and witness.changed:
            found = export.attributes(handle, witness.owner, times=True)
            # Writing leaves the access time alone, and reading the change time.
            agree = _agree(found.changed, witness.changed), _agree(found.accessed, witness.accessed)
            return _Sighting.KNOWN if is_ours and any(agree) else _Sighting.ALIKE
    except GoneError:
        return _Sighting.MISSING
    except (RefusedError, NotReadyError):
        pass
    return _Sighting.UNCLEAR


def _goes_by_handle(export: Export, witness: Witness) -> bool:
    """The root's handle may be common to many volumes, so it goes by its times."""
    return bool(witness.handle) and not (witness.path and export.within(witness.path) == "")


def _predates(export: Export, witness: Witness) -> bool:
    """Whether a missing file has never been here. Removing it would have changed its folder."""
    if (path := export.within(witness.path)) is None:
        return True
    way: list[bytes] = []
    try:
        with suppress(GoneError):
            way.extend(export.walk(path, witness.owner))
        folder = way[: path.count("/") + 1][-1]
        changed = export.attributes(folder, witness.owner, times=True).changed
    except RefusedError:
        return False
    return way[-1] != witness.handle and changed <= min(witness.changed, witness.accessed)


def _knows_a_cached_file(export: Export, cached: Cached) -> bool:
    """The kernel cannot list what it has cached, but can be asked about the server's names."""
    names = (os.fsdecode(name) for name in [b"", *export.names()] if b"/" not in name)
    files = filter(None, map(cached, names))
    return any(_look_for(export, file) is _Sighting.KNOWN for file in files)


def _agree(time: int, other: Optional[int]) -> bool:
    """Whole seconds agree too easily."""
    return time == other and time % 10**9 != 0
