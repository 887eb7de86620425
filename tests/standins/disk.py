"""One volume in memory, answering what the proof asks of a server."""

import copy
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, Identity, Offer, Witness
from guestinit.nfs.dialect import (
    EVERY_RIGHT,
    FILE,
    FOLDER,
    WRITING_RIGHTS,
    Attributes,
    DeniedError,
    Dialect,
    GoneError,
    Listing,
)
from guestinit.nfs.export import Export

PATH = "/exports/data"
BY_NUMBER = bytes.fromhex("0100010007000000")


@dataclass
class File:
    handle: bytes
    fileid: int
    changed: int
    accessed: int
    owner: tuple = ROOT_USER  # another's folder has mode 700
    kind: int = FILE
    committed: int = 0  # the change time that a power cut would leave


class Disk(Dialect):
    """A server in memory. Two that are filled alike differ only in times and file handles."""

    version = 4
    clock, time = 0, int

    def __init__(self, root=BY_NUMBER, owner=ROOT_USER, hashes_paths=False):
        self.files = {"": File(root, 2, self.now(), 0, owner, FOLDER)}
        self.hashes_paths, self.is_read_only, self.verifier = hashes_paths, False, os.urandom(8)
        self.fsid, self.squashes, self.checks_subtrees = (7, 0), False, False
        self.delegated = set()

    @classmethod
    def now(cls):
        cls.clock = max(cls.clock, cls.time()) + 1
        return cls.clock

    def make(self, *paths, owner=ROOT_USER):
        for path in paths:
            fileid, now = max(file.fileid for file in self.files.values()) + 1, self.now()
            handle = b"\1\0\1\1" + BY_NUMBER[4:] + fileid.to_bytes(4, "little") + os.urandom(4)
            handle = hashlib.md5(path.encode()).digest() if self.hashes_paths else handle
            self.files[path] = File(handle, fileid, now, now, owner, committed=now)
            self.files[os.path.dirname(path)].kind = FOLDER
            self.touch(os.path.dirname(path))
        return self

    def touch(self, path):
        self.files[path].changed = self.now()

    def remove(self, path):
        del self.files[path]
        self.touch(os.path.dirname(path))

    def snapshot(self):
        """As another server has it."""
        other = copy.deepcopy(self)
        other.verifier = os.urandom(8)
        return other

    def cut_power(self):
        self.verifier = os.urandom(8)
        for file in (file for file in self.files.values() if file.kind == FILE):
            file.changed = file.committed

    def witness(self, path, handles=True, writing=False):
        file = self.files[path]
        handle, where = file.handle if handles else b"", f"{PATH}/{path}"
        return Witness(handle, file.fileid, writing, where, file.owner, file.changed, file.accessed)

    def kernel(self, *writing, handles=True):
        """What a client knows that has these files open."""
        files = tuple(self.witness(path, handles, writing=True) for path in writing)
        root = self.witness("")
        return Identity(4, self.fsid, root if handles else None, root.changed, files)

    def notes(self):
        return Export(self, PATH).survey()

    def attributes(self, handle, user=ROOT_USER, times=False):
        path = self._find(handle, user)
        if times and path in self.delegated:
            raise AssertionError("that recalls a delegation")
        file = self.files[path]
        stamps = (file.changed, file.accessed) if times else (0, 0)
        return Attributes(self.fsid, file.fileid, *stamps, file.kind, repr(file.owner).encode())

    def attributes_of(self, handles, times=False):
        found = {}
        for handle in handles:
            with suppress(GuestinitError):
                found[handle] = self.attributes(handle, times=times)
        return found

    def rights(self, handle, user):
        is_squashed = self.squashes and user == ROOT_USER
        self._find(handle, user)
        return EVERY_RIGHT & ~WRITING_RIGHTS if self.is_read_only or is_squashed else EVERY_RIGHT

    def write_verifier(self, file, user):
        found = self.files[self._find(file, user)]
        found.committed = found.changed
        return self.verifier

    def listing(self, directory, page, user=ROOT_USER):
        paths = self.names(directory, user)
        shown = (self.attributes(self.files[os.fsdecode(p)].handle, user, True) for p in paths)
        return Listing(dict(zip(map(os.path.basename, paths), shown)))

    def owner(self, handle):
        return self.files[self._find(handle, ROOT_USER)].owner

    def open_export(self, export):
        return self.files[""].handle, Offer(4)

    def names(self, directory, user=ROOT_USER):
        folder = self._enter(directory, user)
        return [os.fsencode(p) for p in self.files if p and os.path.dirname(p) == folder]

    def lookup(self, directory, name, user=ROOT_USER):
        path = os.path.join(self._enter(directory, user), os.fsdecode(name))
        if path not in self.files:
            raise GoneError
        return self.files[path].handle

    def _may_enter(self, folder, user):
        return not self.squashes or self.files[folder].owner in (user, ROOT_USER)

    def _enter(self, handle, user):
        if not self._may_enter(folder := self._find(handle, user), user):
            raise DeniedError
        return folder

    def _find(self, handle, user):
        for path, file in self.files.items():
            is_hidden = path and not self._may_enter(os.path.dirname(path), user)
            if file.handle == handle and not (is_hidden and self.checks_subtrees):
                return path
        raise GoneError
