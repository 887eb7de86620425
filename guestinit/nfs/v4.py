"""NFS version 4. Minor version 0 (RFC 7530) needs no state, so a session (RFC 8881) is opened
only on a server that has turned it off."""

import grp
import os
import posixpath
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, Offer, User
from guestinit.nfs.dialect import NFS_PROGRAM, Attributes, Dialect, require_success
from guestinit.nfs.rpc import Connection, RefusedError, UnavailableError
from guestinit.nfs.xdr import Reader, opaque, u32, u64

_COMPOUND = 1
_GETATTR, _GETFH, _LOOKUP, _PUTFH, _PUTROOTFH = 9, 10, 15, 22, 24
_READDIR, _READLINK = 26, 27
_EXCHANGE_ID, _CREATE_SESSION, _DESTROY_SESSION, _SEQUENCE, _DESTROY_CLIENTID = 42, 43, 44, 53, 57
_MINOR_VERS_MISMATCH = 10021
_FSID, _FILEID, _OWNER, _GROUP, _TIME_ACCESS, _TIME_METADATA = 8, 20, 36, 37, 47, 52
_TYPE, _SYMLINK, _MOST_LINKS = 1, 5, 40
_CHANNEL = u32(0, 8192, 8192, 1024, 8, 1, 0)


def _id_of(principal: bytes, look_up: Callable[[str], int]) -> int:
    """A server gives a number, or NAME@DOMAIN for the guest to map as idmapd would."""
    name = principal.decode(errors="replace").partition("@")[0]
    with suppress(KeyError, ValueError):
        return (int(name) if name.isdecimal() else look_up(name)) & 0xFFFFFFFF
    return 0


def _request(minor: int, *operations: bytes) -> bytes:
    return u32(0, minor, len(operations)) + b"".join(operations)  # with an empty tag


def _last_result(reply: Reader, operations: int) -> Reader:
    status = reply.u32()
    if status == _MINOR_VERS_MISMATCH:
        raise UnavailableError("it offers neither NFS 4.0 nor 4.1")
    require_success(status)
    reply.opaque(), reply.u32()  # the tag and the number of results
    for _ in range(operations):
        operation = reply.u32()
        require_success(reply.u32())
        if operation == _SEQUENCE:
            reply.take(36)
    return reply


def _asking_for(wanted: int) -> bytes:
    return u32(_GETATTR, 2, wanted & 0xFFFFFFFF, wanted >> 32)


def _values(reply: Reader, wanted: int) -> Reader:
    words = Reader(reply.take(4 * (count := reply.u32())))
    if sum(words.u32() << 32 * index for index in range(count)) != wanted:
        raise RefusedError("it does not report a file's id, owner or times")
    return Reader(reply.opaque())


class Version4(Dialect):
    version = 4

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = b""
        self._session: Optional[bytes] = None
        self._sequence = 0

    def require_minor_version(self, minor: int) -> None:
        try:
            with suppress(RefusedError):  # for want of a session, which shows that it knows of them
                self._send(minor, u32(_PUTROOTFH))
        except UnavailableError:
            raise UnavailableError(f"it does not offer NFS version 4.{minor}") from None

    def attributes(self, handle: bytes, user: User = ROOT_USER, times: bool = False) -> Attributes:
        stamps = (_TIME_ACCESS, _TIME_METADATA) if times else ()
        values = self._getattr(handle, user, _FSID, _FILEID, *stamps)
        fsid, fileid = (values.u64(), values.u64()), values.u64()
        accessed, changed = [values.u64() * 10**9 + values.u32() for _ in stamps] or (0, 0)
        return Attributes(fsid, fileid, changed, accessed)

    def fileids(self, handles: Sequence[bytes]) -> Mapping[bytes, int]:
        if self._session:  # which has one slot
            return {}
        put, ask, found = u32(_PUTFH), _asking_for(1 << _FILEID), {}
        requests = [_request(0, put + opaque(handle), ask) for handle in handles]
        replies = self.connection.calls(NFS_PROGRAM, 4, _COMPOUND, requests)
        for handle, reply in zip(handles, replies):
            with suppress(GuestinitError):
                found[handle] = _values(_last_result(reply, 2), 1 << _FILEID).u64()
        return found

    def owner(self, handle: bytes) -> User:
        values = self._getattr(handle, ROOT_USER, _OWNER, _GROUP)
        uid = _id_of(values.opaque(), lambda name: pwd.getpwnam(name).pw_uid)
        return uid, _id_of(values.opaque(), lambda name: grp.getgrnam(name).gr_gid)

    def open_export(self, export: str) -> tuple[bytes, Offer]:
        """Follows symlinks as the kernel does: in version 3 that is mountd's work."""
        root, path = self._compound(u32(_PUTROOTFH), u32(_GETFH)).opaque(), export
        for _ in range(_MOST_LINKS):
            handle, parts = root, [*filter(None, path.split("/"))]
            for depth, name in enumerate(parts):
                handle = self.lookup(handle, os.fsencode(name))
                if self._getattr(handle, ROOT_USER, _TYPE).u32() == _SYMLINK:
                    target = os.fsdecode(self._on(handle, ROOT_USER, u32(_READLINK)).opaque())
                    way = posixpath.join("/", *parts[:depth], target, *parts[depth + 1 :])
                    path = posixpath.normpath(way)
                    break
            else:
                return handle, Offer(4, leads_to="" if path == export else path)
        raise RefusedError("that path has a loop of symlinks in it")

    def names(self, directory: bytes, user: User = ROOT_USER) -> list[bytes]:
        reply = self._on(directory, user, u32(_READDIR) + u64(0) + bytes(8) + u32(1024, 2048, 0))
        reply.take(8)
        names = []
        while reply.u32():
            reply.u64()
            names.append(reply.opaque())
            reply.take(4 * reply.u32()), reply.opaque()  # no attributes were asked for
        return names

    def lookup(self, directory: bytes, name: bytes, user: User = ROOT_USER) -> bytes:
        return self._on(directory, user, u32(_LOOKUP) + opaque(name), u32(_GETFH)).opaque()

    def finish(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(GuestinitError):
                self._send(1, u32(_DESTROY_SESSION) + session)
                self._send(1, u32(_DESTROY_CLIENTID) + self._client)

    def _getattr(self, handle: bytes, user: User, *attributes: int) -> Reader:
        wanted = sum(1 << attribute for attribute in attributes)
        return _values(self._on(handle, user, _asking_for(wanted)), wanted)

    def _on(self, handle: bytes, user: User, *operations: bytes) -> Reader:
        return self._compound(u32(_PUTFH) + opaque(handle), *operations, user=user)

    def _compound(self, *operations: bytes, user: User = ROOT_USER) -> Reader:
        if self._session is None:
            try:
                return self._send(0, *operations, user=user)
            except UnavailableError:
                self._session = self._open_session()
        self._sequence += 1
        sequence = u32(_SEQUENCE) + self._session + u32(self._sequence, 0, 0, 0)
        return self._send(1, sequence, *operations, user=user)

    def _open_session(self) -> bytes:
        # An owner of our own, or the server would take us for the kernel's client rebooting.
        owner = os.urandom(8) + opaque(b"guestinit " + os.urandom(12).hex().encode())
        reply = self._send(1, u32(_EXCHANGE_ID) + owner + u32(0, 0, 0))
        self._client, sequence = reply.take(8), reply.u32()
        request = self._client + u32(sequence, 0) + _CHANNEL * 2 + u32(0, 1, 0)
        self._sequence = 0
        return self._send(1, u32(_CREATE_SESSION) + request).take(16)

    def _send(self, minor: int, *operations: bytes, user: User = ROOT_USER) -> Reader:
        """Returns a reader that stands at the last operation's result."""
        reply = self.connection.call(NFS_PROGRAM, 4, _COMPOUND, _request(minor, *operations), user)
        return _last_result(reply, len(operations))
