"""Decides whether a server holds the volume that we know. docs/proof.md gives the reasons.

Two volumes can share an export path, an fsid, a root handle, file names and inode numbers. Short
of being clones, they share no handle with a random part, and no time to the nanosecond.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Optional, TypeVar

from guestinit.model import ROOT_USER, Finding, Identity, User, Verdict, Witness, is_beneath
from guestinit.nfs.dialect import Attributes, DeniedError, Dialect, GoneError, NotReadyError
from guestinit.nfs.rpc import RefusedError

T = TypeVar("T")
Cached = Callable[[str], Optional[Witness]]  # what the kernel remembers of a name in the root

_WITNESSES, _AT_ONCE = 4, 64
# Every ext4 file system has a lost+found with the same handle.
_NO_PROOF = (b".", b"..", b"lost+found", b".zfs")
_RANDOM_HANDLES = re.compile(
    rb"\x01\x00[\x05-\x07].{9,}"  # Linux's, where the export is known by its UUID
    rb"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # sdc-nfs's
    # illumos's, whose first word is random on ZFS and a device number elsewhere.
    rb"|.{4}.(?!\0\0\0).{3}\x0a\0.{10}\x0a\0.{10}(.{4})?",
    re.DOTALL,
)


class _Sighting(Enum):
    KNOWN = auto()
    MISSING = auto()
    UNCLEAR = auto()  # replaced, or out of our reach


def has_random_id(handle: bytes) -> bool:
    return bool(_RANDOM_HANDLES.fullmatch(handle))


class Export:
    """One export at one server, as root sees it or, where root is squashed, as an owner does."""

    def __init__(self, dialect: Dialect, path: str, root: Optional[Witness] = None) -> None:
        self._dialect = dialect
        self._path = path
        # Not cached_property: before Python 3.12 its one lock makes all wait for a silent server.
        self.root = handle = cache(lambda: root.handle if root else dialect.open_export(path)[0])
        self.top = cache(lambda: dialect.attributes(handle(), times=True))
        self._owner = cache(lambda: _owner_of(dialect, handle))

    def survey(self) -> Identity:
        """Notes the root and a few of the files in it."""
        witnesses = []
        for name in self.names():
            with suppress(RefusedError, NotReadyError):
                handle = self._lookup(self.root(), name, ROOT_USER)
                found = self._attributes(handle, ROOT_USER)
                if found.fsid == self.top().fsid:
                    witnesses.append(Witness(handle, found.fileid))
        root = Witness(self.root(), self.top().fileid)
        version = self._dialect.version
        return Identity(version, self.top().fsid, root, self.top().changed, tuple(witnesses))

    def names(self) -> list[bytes]:
        with suppress(RefusedError):
            names = self._as(ROOT_USER, lambda user: self._dialect.names(self.root(), user))
            return [name for name in names if name not in _NO_PROOF][:_WITNESSES]
        return []

    def honoured(self, witnesses: Sequence[Witness]) -> set[Witness]:
        """The quick way for many files. Those that it leaves out must be looked for."""
        asked = [each for each in witnesses if self._goes_by_handle(each)]
        fileids: dict[bytes, int] = {}
        with suppress(RefusedError):
            for start in range(0, len(asked), _AT_ONCE):
                fileids.update(self._dialect.fileids([w.handle for w in asked[start:][:_AT_ONCE]]))
        return {each for each in asked if fileids.get(each.handle) == each.fileid}

    def look_for(self, witness: Witness, to_prove: bool = True) -> _Sighting:
        try:
            if self._goes_by_handle(witness):
                found = self._attributes(witness.handle, witness.owner)
                # sdc-nfs's handle stands for a path, and so for whatever was renamed over it.
                return _Sighting.KNOWN if found.fileid == witness.fileid else _Sighting.UNCLEAR
            if (parts := self._parts(witness)) is None:
                return _Sighting.UNCLEAR
            *_, handle = self._walk(parts, witness.owner)
            found = self._attributes(handle, witness.owner)
            if found.fileid != witness.fileid:
                return _Sighting.MISSING
            # Volumes that were filled alike have the same inode numbers.
            if to_prove and _share_a_time(witness, self._attributes(handle, witness.owner, True)):
                return _Sighting.KNOWN
        except GoneError:
            return _Sighting.MISSING
        except (RefusedError, NotReadyError):
            pass
        return _Sighting.UNCLEAR

    def predates(self, witness: Witness) -> bool:
        """Whether a missing file has never been here. Removing it would have changed its folder."""
        if (parts := self._parts(witness)) is None:
            return True
        way: list[bytes] = []
        try:
            with suppress(GoneError):
                way.extend(self._walk(parts, witness.owner))
            folder = way[: len(parts) or 1][-1] if way else self.root()
            changed = self._attributes(folder, witness.owner, times=True).changed
        except RefusedError:
            return False
        return changed <= min(witness.changed, witness.accessed)

    def _goes_by_handle(self, witness: Witness) -> bool:
        """The root's handle may be common to many volumes, so it goes by its times."""
        is_root = witness.path and self._path and witness.path.rstrip("/") == self._path.rstrip("/")
        return bool(witness.handle) and not is_root

    def _parts(self, witness: Witness) -> Optional[list[bytes]]:
        if not self._path or not (
            witness.path == self._path or is_beneath(witness.path, self._path)
        ):
            return None
        return list(filter(None, os.fsencode(witness.path[len(self._path) :]).split(b"/")))

    def _walk(self, parts: list[bytes], owner: User) -> Iterator[bytes]:
        yield (handle := self.root())
        for part in parts:
            yield (handle := self._lookup(handle, part, owner))

    def _lookup(self, folder: bytes, name: bytes, owner: User) -> bytes:
        return self._as(owner, lambda user: self._dialect.lookup(folder, name, user))

    def _attributes(self, handle: bytes, owner: User, times: bool = False) -> Attributes:
        return self._as(owner, lambda user: self._dialect.attributes(handle, user, times))

    def _as(self, owner: User, call: Callable[[User], T]) -> T:
        """Where the server checks subtrees, a file that a user may not reach is stale to them."""
        try:
            return call(ROOT_USER)
        except (GoneError, DeniedError):
            user = self._owner() if owner == ROOT_USER else owner
            if user == ROOT_USER:
                raise
        return call(user)


def _owner_of(dialect: Dialect, root: Callable[[], bytes]) -> User:
    with suppress(RefusedError):
        return dialect.owner(root())
    return ROOT_USER


def judge(
    dialect: Dialect,
    path: str,
    kernel: Optional[Identity],
    notes: Optional[Identity],
    moving: bool = True,
    cached: Optional[Cached] = None,
) -> Finding:
    """Weighs a server's answers against what the kernel holds and what we noted earlier."""
    if kernel and notes and is_of_another_mount(notes, kernel, moving):
        notes = None
    known = [identity for identity in (kernel, notes) if identity]
    root = next((identity.root for identity in known if identity.root), None)
    export = Export(dialect, path, root)
    proven = bool(root and has_random_id(root.handle))
    try:
        if root and export.top().fileid != root.fileid and not proven:
            return Finding(Verdict.DIFFERENT, "its root directory is another")
    except GoneError:
        return Finding(Verdict.DIFFERENT, "it does not know the volume's root directory")

    # Handles first: they cost one call each, and need no times.
    missing = []
    witnesses = [witness for identity in known for witness in identity.witnesses]
    honoured = export.honoured([witness for witness in witnesses if moving and witness.writing])
    proven |= bool(honoured)
    for witness in sorted(witnesses, key=lambda witness: not witness.handle):
        if not proven or (moving and witness.writing and witness not in honoured):
            sighting = export.look_for(witness, to_prove=not proven)
            proven |= sighting is _Sighting.KNOWN
            missing += [witness] if sighting is _Sighting.MISSING else []

    # A copy that lags would lose the file's unwritten data. Where the mount already is, that no
    # longer matters.
    for writer in (witness for witness in missing if witness.writing):
        if (writer.handle and not proven) or ((moving or not proven) and export.predates(writer)):
            return Finding(Verdict.DIFFERENT, "it does not know a file that is open for writing")
    if proven:
        return Finding(Verdict.SAME)
    lacks_all_noted = notes and notes.witnesses and {*notes.witnesses} <= {*missing}
    if notes and lacks_all_noted and export.top().changed <= (notes.changed or 0):
        return Finding(Verdict.DIFFERENT, "it knows none of the volume's files")
    # If we emptied the volume ourselves, the kernel knows better than the notes.
    lacks_some = known and not {*known[0].witnesses}.isdisjoint(missing)
    if path and not lacks_some and any(export.top().changed == each.changed for each in known):
        return Finding(Verdict.SAME)
    if cached and _knows_a_cached_file(export, cached):
        # The kernel will forget it, perhaps before the volume is free to be remounted.
        return Finding(Verdict.SAME, identity=export.survey())
    return Finding(Verdict.UNPROVEN, _lack(known, root))


def _knows_a_cached_file(export: Export, cached: Cached) -> bool:
    """The kernel cannot list what it has cached, but can be asked about the server's names."""
    names = (os.fsdecode(name) for name in [b"", *export.names()] if b"/" not in name)
    return any(
        export.look_for(file) is _Sighting.KNOWN for file in filter(None, map(cached, names))
    )


def is_of_another_mount(notes: Identity, kernel: Identity, moving: bool) -> bool:
    if kernel.version != notes.version:
        return True
    if kernel.root and notes.root:
        return kernel.root.handle != notes.root.handle
    # Somebody may have mounted another volume by hand, and version 4 promises to keep its fsid.
    return not moving and kernel.version == 4 and kernel.fsid != notes.fsid


def _share_a_time(witness: Witness, found: Attributes) -> bool:
    """Writing leaves the access time alone, and reading the change time."""
    is_exact = witness.accessed % 10**9 != 0
    return witness.changed == found.changed or (is_exact and witness.accessed == found.accessed)


def _lack(known: list[Identity], root: Optional[Witness]) -> str:
    has_files = any(identity.witnesses for identity in known)
    files = "it shows none of the files that we know" if has_files else "we know none of its files"
    handle = "its root handle has no random id" if root else "its root handle was never noted"
    return f"nothing shows that it is the same volume: {files}, and {handle}"
