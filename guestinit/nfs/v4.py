"""NFS version 4. Minor version 0 (RFC 7530) needs no state, so a session (RFC 8881) is opened
only on a server that has turned it off."""

import os
from contextlib import suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.identity import Attributes
from guestinit.model import Offer
from guestinit.nfs.dialect import NFS_PROGRAM, Dialect, require_success
from guestinit.nfs.rpc import Connection, UnavailableError
from guestinit.nfs.xdr import MalformedError, Reader, opaque, u32, u64

_GETATTR, _GETFH, _LOOKUP, _PUTFH, _PUTROOTFH, _READDIR = 9, 10, 15, 22, 24, 26
_EXCHANGE_ID, _CREATE_SESSION, _DESTROY_SESSION, _SEQUENCE, _DESTROY_CLIENTID = 42, 43, 44, 53, 57
_MINOR_VERS_MISMATCH = 10021
_WANTED = u32(2, 1 << 8 | 1 << 20, 1 << 52 - 32)  # fsid, fileid and time_metadata
_CHANNEL = u32(0, 8192, 8192, 1024, 8, 1, 0)


class Version4(Dialect):
    version = 4

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = b""
        self._session: Optional[bytes] = None
        self._sequence = 0

    def attributes(self, handle: bytes) -> Attributes:
        reply = self._on(handle, u32(_GETATTR) + _WANTED)
        if reply.take(len(_WANTED)) != _WANTED:
            raise MalformedError("it does not report file ids and change times")
        values = Reader(reply.opaque())
        fsid = (values.u64(), values.u64())
        return Attributes(fsid, values.u64(), values.u64() * 10**9 + values.u32())

    def open_export(self, export: str) -> tuple[bytes, Offer]:
        handle = self._compound(u32(_PUTROOTFH), u32(_GETFH)).opaque()
        for name in filter(None, os.fsencode(export).split(b"/")):
            handle = self.lookup(handle, name)
        return handle, Offer(4)

    def names(self, directory: bytes) -> list[bytes]:
        reply = self._on(directory, u32(_READDIR) + u64(0) + bytes(8) + u32(1024, 2048, 0))
        reply.take(8)
        names = []
        while reply.u32():
            reply.u64()
            names.append(reply.opaque())
            reply.take(4 * reply.u32()), reply.opaque()  # no attributes were asked for
        return names

    def lookup(self, directory: bytes, name: bytes) -> bytes:
        return self._on(directory, u32(_LOOKUP) + opaque(name), u32(_GETFH)).opaque()

    def finish(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(GuestinitError):
                self._send(1, u32(_DESTROY_SESSION) + session)
                self._send(1, u32(_DESTROY_CLIENTID) + self._client)

    def _on(self, handle: bytes, *operations: bytes) -> Reader:
        return self._compound(u32(_PUTFH) + opaque(handle), *operations)

    def _compound(self, *operations: bytes) -> Reader:
        if self._session is None:
            try:
                return self._send(0, *operations)
            except UnavailableError:
                self._session = self._open_session()
        self._sequence += 1
        sequence = u32(_SEQUENCE) + self._session + u32(self._sequence, 0, 0, 0)
        return self._send(1, sequence, *operations)

    def _open_session(self) -> bytes:
        # An owner of our own, or the server would take us for the kernel's client rebooting.
        owner = os.urandom(8) + opaque(b"guestinit " + os.urandom(12).hex().encode())
        reply = self._send(1, u32(_EXCHANGE_ID) + owner + u32(0, 0, 0))
        self._client, sequence = reply.take(8), reply.u32()
        request = self._client + u32(sequence, 0) + _CHANNEL * 2 + u32(0, 1, 0)
        self._sequence = 0
        return self._send(1, u32(_CREATE_SESSION) + request).take(16)

    def _send(self, minor: int, *operations: bytes) -> Reader:
        """Returns a reader that stands at the last operation's result."""
        request = opaque(b"") + u32(minor, len(operations)) + b"".join(operations)
        reply = self.connection.call(NFS_PROGRAM, 4, 1, request)
        status = reply.u32()
        if status == _MINOR_VERS_MISMATCH:
            raise UnavailableError("it offers neither NFS 4.0 nor 4.1")
        require_success(status)
        reply.opaque(), reply.u32()  # the tag and the number of results
        for _ in operations:
            operation = reply.u32()
            require_success(reply.u32())
            if operation == _SEQUENCE:
                reply.take(36)
        return reply
