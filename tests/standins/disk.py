"""One volume in memory, answering what the proof asks of a server."""

import os
from contextlib import suppress
from dataclasses import dataclass

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, Identity, Offer, Witness
from guestinit.nfs.dialect import Attributes, DeniedError, Dialect, GoneError
from guestinit.nfs.proof import Export

PATH = "/exports/data"
BY_NUMBER = bytes.fromhex("0100010007000000")


@dataclass
class File:
    handle: bytes
    fileid: int
    changed: int
    accessed: int
    owner: tuple = ROOT_USER  # another's folder has mode 700


class Disk(Dialect):
    """A server in memory. Two that are filled alike differ only in times and file handles."""

    version = 4
    clock = 0

    def __init__(self, root=BY_NUMBER, owner=ROOT_USER):
        self.files = {"": File(root, 2, self.now(), 0, owner)}
        self.fsid, self.squashes, self.checks_subtrees = (7, 0), False, False
        self.delegated = set()

    @classmethod
    def now(cls):
        cls.clock += 1
        return cls.clock

    def make(self, *paths, owner=ROOT_USER):
        for path in paths:
            fileid, now = max(file.fileid for file in self.files.values()) + 1, self.now()
            self.files[path] = File(os.urandom(8), fileid, now, now, owner)
            self.touch(os.path.dirname(path))
        return self

    def touch(self, path):
        self.files[path].changed = self.now()

    def remove(self, path):
        del self.files[path]
        self.touch(os.path.dirname(path))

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
        return Attributes(self.fsid, file.fileid, *([file.changed, file.accessed] if times else []))

    def fileids(self, handles):
        found = {}
        for handle in handles:
            with suppress(GuestinitError):
                found[handle] = self.attributes(handle).fileid
        return found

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
