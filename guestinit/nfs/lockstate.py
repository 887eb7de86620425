"""Asks a version 4 server which run of which server it is, and whether it has a lock of ours."""

import os
from contextlib import closing
from enum import Enum
from typing import NamedTuple, Optional

from guestinit.model import Mount, User
from guestinit.nfs.dialect import NFS_PROGRAM, require_success
from guestinit.nfs.rpc import Connection, RefusedError
from guestinit.nfs.xdr import Reader, opaque, u32, u64

_COMPOUND, _LOCKT, _PUTFH, _SETCLIENTID, _SETCLIENTID_CONFIRM, _EXCHANGE_ID = 1, 13, 22, 35, 36, 42
_WRITE_LOCK, _DENIED, _GRACE = 2, 10010, 10013
_TIMEOUT = 1


class Run(NamedTuple):
    scope: bytes  # empty before version 4.1
    boot: bytes


class Change(Enum):
    NONE = "none"
    RESTART = "restart"  # or another node that goes by the same name
    SERVER = "server"
    UNKNOWN = "unknown"


def compare(before: Optional[Run], now: Optional[Run]) -> Change:
    if before and now and before.scope != now.scope:
        return Change.SERVER
    if not (before and now and before.boot and now.boot):
        return Change.UNKNOWN
    return Change.NONE if before == now else Change.RESTART


def meet(address: str, port: int) -> Run:
    """Half of a client id is the server's start time, and two ids show which half. They are never
    confirmed, so the server forgets them."""
    with closing(Connection(address, port, _TIMEOUT)) as connection:
        try:
            (one, scope), (other, _) = _exchange_id(connection), _exchange_id(connection)
        except RefusedError:
            one, other, scope = _set_client_id(connection)[:8], _set_client_id(connection)[:8], b""
    halves = (slice(0, 4), slice(4, 8))
    return Run(scope, b"".join(one[half] for half in halves if one[half] == other[half]))


def keeps_lock(mount: Mount, file: bytes, user: User, byte: int) -> bool:
    """Linux puts the mount's device number in the name of a lock's owner. A server that is in its
    grace period will not say, and then the kernel cannot yet have given the lock up."""
    with closing(Connection(mount.address, mount.port, _TIMEOUT)) as connection:
        client = _set_client_id(connection)
        confirm = u32(0, 0, 1, _SETCLIENTID_CONFIRM) + client
        require_success(connection.call(NFS_PROGRAM, 4, _COMPOUND, confirm).u32())
        test = u32(_LOCKT, _WRITE_LOCK) + u64(byte) + u64(1) + client[:8] + opaque(b"guestinit")
        request = u32(0, 0, 2, _PUTFH) + opaque(file) + test
        reply = connection.call(NFS_PROGRAM, 4, _COMPOUND, request, user)
    if (status := reply.u32()) != _DENIED:
        return status == _GRACE
    reply.opaque(), reply.take(48)  # the tag, the results' heads, the lock and its client's id
    major, minor = map(int, mount.device.split(":"))
    return reply.opaque().startswith(b"lock id:" + u32(major << 20 | minor))


def _exchange_id(connection: Connection) -> tuple[bytes, bytes]:
    reply = _introduce(connection, 1, _EXCHANGE_ID, u32(0, 0, 0))
    client = reply.take(8)
    reply.take(20), reply.opaque()  # a sequence number, flags, no protection, and the owner
    return client, reply.opaque()


def _set_client_id(connection: Connection) -> bytes:
    no_callback = u32(0) + opaque(b"tcp") + opaque(b"0.0.0.0.0.0") + u32(0)
    return _introduce(connection, 0, _SETCLIENTID, no_callback).take(16)  # and its verifier


def _introduce(connection: Connection, minor: int, operation: int, rest: bytes) -> Reader:
    owner = os.urandom(8) + opaque(b"guestinit " + os.urandom(12).hex().encode())
    reply = connection.call(NFS_PROGRAM, 4, _COMPOUND, u32(0, minor, 1, operation) + owner + rest)
    require_success(reply.u32())
    reply.opaque(), reply.take(12)  # the tag, and the head of the one result
    return reply
