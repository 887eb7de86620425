"""Decides whether a server holds the volume that we know. docs/architecture.md gives the reasons.

Two volumes can share an export path, an fsid, a root handle, file names and inode numbers. Short
of being copies, they share no handle with a random part, and no time to the nanosecond. A copy
shares those too, and is known by a change time that has gone back.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, Optional

from guestinit.model import Finding, Identity, Receipt, Verdict, Witness
from guestinit.nfs.dialect import Attributes, Dialect, GoneError, NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.handles import has_random_id
from guestinit.nfs.rpc import RefusedError
from guestinit.runtime.logs import span

Cached = Callable[[str], Optional[Witness]]  # what the kernel remembers of a name in the root

_LACKS_A_WRITER = "it does not know a file that is open for writing"


class _Sighting(Enum):
    KNOWN = auto()
    MISSING = auto()
    ALIKE = auto()  # there, with a handle that proves nothing and none of its times
    UNCLEAR = auto()  # replaced, or out of our reach


class _Memory(NamedTuple):
    """What the kernel holds of a volume, and what we noted earlier."""

    kernel: Optional[Identity]
    notes: Optional[Identity]

    @property
    def identities(self) -> list[Identity]:
        return [identity for identity in self if identity]

    @property
    def root(self) -> Optional[Witness]:
        return next((identity.root for identity in self.identities if identity.root), None)

    @property
    def witnesses(self) -> list[Witness]:
        files = [witness for identity in self.identities for witness in identity.witnesses]
        return [*files, *_as_witnesses(self.notes.receipts if self.notes else ())]


def judge(
    dialect: Dialect,
    path: str,
    kernel: Optional[Identity],
    notes: Optional[Identity],
    moving: bool = True,
    cached: Optional[Cached] = None,
    is_same_server: bool = False,
) -> Finding:
    """Asks in turn: has it our root? Is it our volume, or a copy? Does it lack anything stable?

    The server that we were talking to has lost nothing, so it is spared the last question.
    """
    is_outdated = kernel and notes and is_of_another_mount(notes, kernel, moving)
    memory = _Memory(kernel, None if is_outdated else notes)
    export = Export(dialect, path, memory.root)
    if refusal := _refusal_of_root(export, memory.root):
        return refusal
    sightings = _sight(export, memory, moving)
    lineage = _lineage(export, memory, sightings, moving, cached)
    if is_same_server or not lineage.verdict.is_acceptable:
        return lineage._replace(is_same_server=is_same_server)
    # Elsewhere a doubt is enough to keep a mount away. At its own address it is not.
    has_lookalike = not moving and _Sighting.ALIKE in sightings.values()
    return _weigh(lineage, _lag(export, *memory), has_lookalike)


def is_of_another_mount(notes: Identity, kernel: Identity, moving: bool) -> bool:
    if kernel.version != notes.version:
        return True
    if kernel.root and notes.root:
        return kernel.root.handle != notes.root.handle
    # Somebody may have mounted another volume by hand, and version 4 promises to keep its fsid.
    return not moving and kernel.version == 4 and kernel.fsid != notes.fsid


def _refusal_of_root(export: Export, root: Optional[Witness]) -> Optional[Finding]:
    try:
        if root and export.top().fileid != root.fileid and not has_random_id(root.handle):
            return Finding(Verdict.DIFFERENT, "its root directory is another")
    except GoneError:
        return Finding(Verdict.DIFFERENT, "it does not know the volume's root directory")
    return None


def _sight(export: Export, memory: _Memory, moving: bool) -> dict[Witness, _Sighting]:
    """Looks for files until one proves the volume and, before a move, for every writer's."""
    witnesses = memory.witnesses
    sightings = _sight_together(export, [each for each in witnesses if moving and each.writing])
    proven = _is_proven(memory, sightings)
    # Handles first: they cost one call each, and need no times.
    for witness in sorted(witnesses, key=lambda witness: not has_random_id(witness.handle)):
        if not proven or (moving and witness.writing and witness not in sightings):
            sightings[witness] = _look_for(export, witness, to_prove=not proven)
            proven |= sightings[witness] is _Sighting.KNOWN
    return sightings


def _is_proven(memory: _Memory, sightings: Mapping[Witness, _Sighting]) -> bool:
    root = memory.root
    return bool(root and has_random_id(root.handle)) or _Sighting.KNOWN in sightings.values()


def _lineage(
    export: Export,
    memory: _Memory,
    sightings: Mapping[Witness, _Sighting],
    moving: bool,
    cached: Optional[Cached],
) -> Finding:
    """Whether it is our volume or a copy of it."""
    proven = _is_proven(memory, sightings)
    missing = {witness for witness, seen in sightings.items() if seen is _Sighting.MISSING}
    # A copy that lags would lose the file's unwritten data. Where the mount already is, that no
    # longer matters.
    for writer in (witness for witness in missing if witness.writing):
        if (writer.handle and not proven) or ((moving or not proven) and _predates(export, writer)):
            return Finding(Verdict.BEHIND if proven else Verdict.DIFFERENT, _LACKS_A_WRITER)
    if proven:
        return Finding(Verdict.SAME)
    return _by_its_root(export, memory.identities, memory.notes, missing, cached)


def _weigh(lineage: Finding, lag: str, has_lookalike: bool) -> Finding:
    if lineage.verdict is Verdict.SAME:
        return Finding(Verdict.BEHIND, lag) if lag else lineage
    if lag:
        return Finding(Verdict.DIFFERENT, "it lacks the volume's latest changes, and is no copy")
    if has_lookalike:
        return Finding(Verdict.DIFFERENT, "its files have the names of ours, and other times")
    return lineage


def _by_its_root(
    export: Export,
    known: Sequence[Identity],
    notes: Optional[Identity],
    missing: set[Witness],
    cached: Optional[Cached],
) -> Finding:
    """For a volume that no file has proved."""
    changed = export.top().changed
    if (
        notes
        and notes.witnesses
        and {*notes.witnesses} <= missing
        and changed <= (notes.changed or 0)
    ):
        return Finding(Verdict.DIFFERENT, "it knows none of the volume's files")
    # If we emptied the volume ourselves, the kernel knows better than the notes.
    lacks_some = known and not missing.isdisjoint(known[0].witnesses)
    if export.path and not lacks_some and any(_agree(changed, each.changed) for each in known):
        return Finding(Verdict.SAME)
    if cached and _knows_a_cached_file(export, cached):
        # The kernel will forget it, perhaps before the volume is free to be remounted.
        return Finding(Verdict.SAME, identity=export.survey())
    has_files = any(identity.witnesses for identity in known)
    files = "it shows none of the files that we know" if has_files else "we know none of its files"
    has_root = any(identity.root for identity in known)
    handle = "its root handle has no random id" if has_root else "its root handle was never noted"
    return Finding(
        Verdict.UNPROVEN, f"nothing shows that it is the same volume: {files}, and {handle}"
    )


def _lag(export: Export, kernel: Optional[Identity], notes: Optional[Identity]) -> str:
    """How far it is behind what this guest was told is stable, or "" if it is not."""
    receipts = [each for each in notes.receipts if each.stable] if notes else []
    found = export.present({each.handle: each.owner for each in receipts})
    pairs = [
        (each, there.changed)
        for each in receipts
        if (there := found.get(each.handle)) and there.fileid == each.fileid
    ]
    times = [(each.stable, there) for each, there in pairs]
    is_behind = any(each.is_undone_by(there) for each, there in pairs)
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


def _as_witnesses(receipts: Sequence[Receipt]) -> Iterator[Witness]:
    for each in (each for each in receipts if each.path):
        yield Witness(each.handle, each.fileid, owner=each.owner, changed=each.changed)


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
            *_, handle = export.walk(path, witness.owner)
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
            return _Sighting.KNOWN if is_ours and _share_a_time(witness, found) else _Sighting.ALIKE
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


def _share_a_time(witness: Witness, found: Attributes) -> bool:
    """Writing leaves the access time alone, and reading the change time."""
    return _agree(found.changed, witness.changed) or _agree(found.accessed, witness.accessed)


def _agree(time: int, other: Optional[int]) -> bool:
    """Whole seconds agree too easily."""
    return time == other and time % 10**9 != 0
