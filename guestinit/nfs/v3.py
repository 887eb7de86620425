"""NFS version 3 (RFC 1813), with its portmapper and MOUNT protocols."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import PORTMAPPER_PORT, ROOT_USER, Offer, User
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
from guestinit.nfs.rpc import Connection, RefusedError, SilentError, WrongSecurityError
from guestinit.nfs.xdr import Reader, opaque, u32, u64

_PORTMAPPER, _MOUNT, LOCK_MANAGER = 100000, 100005, 100021
_GETPORT, _GETADDR, _MNT = 3, 3, 1
_GETATTR, _LOOKUP, _ACCESS, _RMDIR, _READDIR, _READDIRPLUS, _COMMIT = 1, 3, 4, 13, 16, 17, 21
_TCP, _UDP = 6, 17
_ATTRIBUTES_SIZE, _TIMES_AND_SIZE, _PAGE_SIZE = 84, 24, 1 << 15
_TRITON_V1_MOUNTD = 1892


def find_port(portmapper: Connection, program: int, version: int, udp: bool = False) -> int:
    """0 if the program is not registered."""
    if ":" not in portmapper.address:
        reply = portmapper.call(
            _PORTMAPPER, 2, _GETPORT, u32(program, version, _UDP if udp else _TCP, 0)
        )
        return reply.u32() & 0xFFFF
    # Version 2 knows only IPv4, where a program may listen on another port (RFC 1833).
    arguments = u32(program, version) + opaque(b"udp6" if udp else b"tcp6") + opaque(b"") * 2
    universal = portmapper.call(_PORTMAPPER, 3, _GETADDR, arguments).opaque()
    port = re.search(rb"\.([0-9]{1,3})\.([0-9]{1,3})$", universal)
    return (int(port[1]) << 8 | int(port[2])) & 0xFFFF if port else 0


def is_elsewhere(address: str, port: int, timeout: float) -> bool:
    """Whether the portmapper has version 3 on another port than this, or on UDP alone."""
    with suppress(GuestinitError), closing(Connection(address, PORTMAPPER_PORT, timeout)) as mapper:
        tcp = find_port(mapper, NFS_PROGRAM, 3)
        return tcp != port if tcp else bool(find_port(mapper, NFS_PROGRAM, 3, udp=True))
    return False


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
        with self._connect(mountd or _TRITON_V1_MOUNTD) as connection:
            reply = connection.call(_MOUNT, 3, _MNT, path)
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
        with suppress(GuestinitError), self._connect(PORTMAPPER_PORT) as connection:
            return find_port(connection, _MOUNT, 3), find_port(connection, LOCK_MANAGER, 4)
        return None, None

    def _connect(self, port: int) -> "closing[Connection]":
        return closing(Connection(self.connection.address, port, self.connection.timeout))
