"""One export at one server, as root sees it or, where root is squashed, as an owner does."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Optional, TypeVar

from guestinit.model import ROOT_USER, Identity, User, Witness, is_beneath
from guestinit.nfs.dialect import (
    Attributes,
    DeniedError,
    Dialect,
    GoneError,
    Listing,
    NotReadyError,
)
from guestinit.nfs.handles import has_random_id
from guestinit.nfs.rpc import RefusedError

T = TypeVar("T")

_WITNESSES, _AT_ONCE = 4, 64
# Every ext4 file system has a lost+found with the same handle.
_NOT_FILES = (b".", b"..", b"lost+found", b".zfs")


class Export:
    def __init__(self, dialect: Dialect, path: str, root: Optional[Witness] = None) -> None:
        self.dialect = dialect
        self.path = path
        # Not cached_property: before Python 3.12 its one lock makes all wait for a silent server.
        self.root = handle = cache(lambda: root.handle if root else dialect.open_export(path)[0])
        self.top = cache(lambda: dialect.attributes(handle(), times=True))
        self._owner = cache(lambda: _owner_of(dialect, handle))
        self._walked: dict[tuple[bytes, bytes], bytes] = {}  # it serves one question, and no longer

    def survey(self) -> Identity:
        """Notes the root and a few of the files in it."""
        witnesses = []
        for name in self.names():
            with suppress(RefusedError, NotReadyError):
                handle = self.lookup(self.root(), name, ROOT_USER)
                needs_time = not has_random_id(handle)
                found = self.attributes(handle, ROOT_USER, times=needs_time)
                if found.fsid == self.top().fsid:
                    changed = found.changed if needs_time else 0
                    witnesses.append(Witness(handle, found.fileid, changed=changed))
        root = Witness(self.root(), self.top().fileid)
        version = self.dialect.version
        return Identity(version, self.top().fsid, root, self.top().changed, tuple(witnesses))

    def names(self) -> list[bytes]:
        with suppress(RefusedError):
            names = self._as(ROOT_USER, lambda user: self.dialect.names(self.root(), user))
            return [name for name in names if name not in _NOT_FILES][:_WITNESSES]
        return []

    def listing(self, folder: bytes, page: bytes) -> Listing:
        """Without what lies on another file system."""
        found = self._as(ROOT_USER, lambda user: self.dialect.listing(folder, page, user), folder)
        entries = found.entries.items()
        ours = {n: e for n, e in entries if n not in _NOT_FILES and e.fsid == self.top().fsid}
        return found._replace(entries=ours)

    def attributes(self, handle: bytes, owner: User, times: bool = False) -> Attributes:
        return self._as(owner, lambda user: self.dialect.attributes(handle, user, times))

    def attributes_of(self, handles: Sequence[bytes], times: bool) -> dict[bytes, Attributes]:
        """The quick way for many files. Those that it leaves out must be asked for one by one."""
        found: dict[bytes, Attributes] = {}
        with suppress(RefusedError):
            for start in range(0, len(handles), _AT_ONCE):
                found.update(self.dialect.attributes_of(handles[start:][:_AT_ONCE], times))
        return found

    def present(self, owners: Mapping[bytes, User]) -> dict[bytes, Attributes]:
        """The attributes and times of those of these handles that the server shows."""
        found = self.attributes_of([*owners], times=True)
        for handle in owners.keys() - found.keys():
            with suppress(RefusedError):
                found[handle] = self.attributes(handle, owners[handle], times=True)
        return found

    def write_verifier(self, file: bytes, owner: User) -> bytes:
        return self._as(owner, lambda user: self.dialect.write_verifier(file, user))

    def lookup(self, folder: bytes, name: bytes, owner: User) -> bytes:
        return self._as(owner, lambda user: self.dialect.lookup(folder, name, user), folder)

    def walk(self, path: str, owner: User) -> Iterator[bytes]:
        """The handles on the way to a path beneath the root, beginning with the root's."""
        yield (handle := self.root())
        for part in filter(None, os.fsencode(path).split(b"/")):
            if (handle, part) not in self._walked:
                self._walked[handle, part] = self.lookup(handle, part, owner)
            yield (handle := self._walked[handle, part])

    def handle_of(self, path: str, owner: User) -> bytes:
        return [*self.walk(path, owner)][-1]

    def within(self, path: str) -> Optional[str]:
        """A path of the server's as one beneath the root, if it lies there."""
        is_inside = self.path and (path == self.path or is_beneath(path, self.path))
        return path[len(self.path) :].strip("/") if is_inside else None

    def _as(self, owner: User, call: Callable[[User], T], folder: bytes = b"") -> T:
        """Where the server checks subtrees, a file that a user may not reach is stale to them."""
        try:
            return call(ROOT_USER)
        except (GoneError, DeniedError) as error:
            user = self._owner() if owner == ROOT_USER else owner
            if owner == ROOT_USER and folder and isinstance(error, DeniedError):
                user = _owner_of(self.dialect, lambda: folder)
            if user == ROOT_USER:
                raise
        return call(user)


def _owner_of(dialect: Dialect, handle: Callable[[], bytes]) -> User:
    with suppress(RefusedError):
        return dialect.owner(handle())
    return ROOT_USER
