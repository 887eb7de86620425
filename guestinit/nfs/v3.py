"""NFS version 3 (RFC 1813), with its MOUNT protocol."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, Offer, User
from guestinit.nfs import portmapper
from guestinit.nfs.dialect import (
    EVERY_RIGHT,
    NFS_PROGRAM,
    Attributes,
    DeniedError,
    Dialect,
    GoneError,
    Listing,
    require_success,
)
from guestinit.nfs.portmapper import LOCK_MANAGER, MOUNTD
from guestinit.nfs.rpc import Connection, RefusedError, SilentError, WrongSecurityError
from guestinit.nfs.xdr import Reader, opaque, u32, u64

_MNT = 1
_GETATTR, _LOOKUP, _ACCESS, _RMDIR, _READDIR, _READDIRPLUS, _COMMIT = 1, 3, 4, 13, 16, 17, 21
_ATTRIBUTES_SIZE, _TIMES_AND_SIZE, _PAGE_SIZE = 84, 24, 1 << 15
_TRITON_V1_MOUNTD = 1892


def _attributes(reply: Reader) -> Attributes:
    kind, mode, _links, owner = reply.u32(), reply.take(4), reply.u32(), reply.take(8)
    reply.take(24)  # its size, space and device
    fsid, fileid = reply.u64(), reply.u64()
    accessed, _, changed = (reply.u32() * 10**9 + reply.u32() for _ in range(3))
    return Attributes((fsid, 0), fileid, changed, accessed, kind, mode + owner)


def _optional_attributes(reply: Reader) -> Optional[Attributes]:
    return _attributes(reply) if reply.u32() else None


class Version3(Dialect):
    version = 3

    def require_flavour(self, root: bytes) -> None:
        """A server describes an export's root under any flavour, and denies the rest."""
        try:
            self._call(_ACCESS, opaque(root) + u32(EVERY_RIGHT))
        except (DeniedError, WrongSecurityError):
            raise WrongSecurityError from None
        except RefusedError:
            pass  # which is for the proof to weigh

    def attributes(self, handle: bytes, user: User = ROOT_USER, times: bool = False) -> Attributes:
        return _attributes(self._call(_GETATTR, opaque(handle), user))

    def attributes_of(
        self, handles: Sequence[bytes], times: bool = False
    ) -> Mapping[bytes, Attributes]:
        replies = self.connection.calls(NFS_PROGRAM, 3, _GETATTR, [*map(opaque, handles)])
        return {h: _attributes(reply) for h, reply in zip(handles, replies) if not reply.u32()}

    def rights(self, handle: bytes, user: User) -> int:
        reply = self._call(_ACCESS, opaque(handle) + u32(EVERY_RIGHT), user)
        _optional_attributes(reply)
        return self._with_the_exports(reply.u32(), handle)

    def owner(self, handle: bytes) -> User:
        reply = self._call(_GETATTR, opaque(handle))
        reply.take(12)  # type, mode and links
        return reply.u32(), reply.u32()

    def open_export(self, export: str) -> tuple[bytes, Offer]:
        mountd, lockd = self._ports()
        if self.mountd_port:  # and so a closed portmapper says nothing of locks
            mountd, lockd = self.mountd_port, lockd != 0
        if mountd == 0:
            raise SilentError("its mountd is not running")
        path = opaque(os.fsencode(export))
        there = self.connection.address, mountd or _TRITON_V1_MOUNTD, self.connection.timeout
        with closing(Connection(*there)) as connection:
            reply = connection.call(*MOUNTD, _MNT, path)
            require_success(reply.u32())
            handle = reply.opaque()
        offer = Offer(3, locks=bool(lockd), mountd_port=None if mountd else _TRITON_V1_MOUNTD)
        return handle, offer

    def names(self, directory: bytes, user: User = ROOT_USER) -> list[bytes]:
        reply = self._call(_READDIR, opaque(directory) + u64(0) + bytes(8) + u32(1024), user)
        reply.take((_ATTRIBUTES_SIZE if reply.u32() else 0) + 8)
        names = []
        while reply.u32():
            reply.u64()  # Triton's version 1 server makes this file id up
            names.append(reply.opaque())
            reply.u64()
        return names

    def listing(self, directory: bytes, page: bytes, user: User = ROOT_USER) -> Listing:
        arguments = opaque(directory) + page + u32(_PAGE_SIZE, _PAGE_SIZE)
        try:
            reply = self._call(_READDIRPLUS, arguments, user)
        except (GoneError, DeniedError):
            raise
        except RefusedError:  # a server may leave it out
            return self._plain_listing(directory, user)
        _optional_attributes(reply)
        verifier, cookie, entries = reply.take(8), b"", {}
        while reply.u32():
            _, name, cookie = reply.u64(), reply.opaque(), reply.take(8)
            if found := _optional_attributes(reply):
                entries[name] = found
            if reply.u32():
                reply.opaque()  # its handle
        return Listing(entries, b"" if reply.u32() or not cookie else cookie + verifier)

    def lookup(self, directory: bytes, name: bytes, user: User = ROOT_USER) -> bytes:
        return self._call(_LOOKUP, opaque(directory) + opaque(name), user).opaque()

    def write_verifier(self, file: bytes, user: User) -> bytes:
        reply = self._call(_COMMIT, opaque(file) + u64(0) + u32(1), user)
        for size in (_TIMES_AND_SIZE, _ATTRIBUTES_SIZE):  # the file before, and after
            reply.take(size if reply.u32() else 0)
        return reply.take(8)

    def _remove(self, handle: bytes, name: bytes) -> None:
        self._call(_RMDIR, opaque(handle) + opaque(name))

    def _plain_listing(self, directory: bytes, user: User) -> Listing:
        entries = {}
        for name in self.names(directory, user):
            with suppress(RefusedError):
                entries[name] = self.attributes(self.lookup(directory, name, user), user)
        return Listing(entries)

    def _call(self, procedure: int, arguments: bytes, user: User = ROOT_USER) -> Reader:
        reply = self.connection.call(NFS_PROGRAM, 3, procedure, arguments, user)
        require_success(reply.u32())
        return reply

    def _ports(self) -> tuple[Optional[int], Optional[int]]:
        """Where mountd and the lock manager listen: 0 if nowhere, None with no portmapper."""
        there = self.connection.address, self.connection.timeout
        with suppress(GuestinitError), portmapper.at(*there) as mapper:
            return mapper.port_of(MOUNTD), mapper.port_of(LOCK_MANAGER)
        return None, None
