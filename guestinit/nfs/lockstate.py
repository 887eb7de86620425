"""Asks a version 4 server which run of which server it is, and whether it has a lock of ours."""

from contextlib import closing
from enum import Enum
from typing import NamedTuple, Optional

from guestinit.model import Mount, User
from guestinit.nfs.rpc import Connection
from guestinit.nfs.security import secure
from guestinit.nfs.v4 import Version4
from guestinit.nfs.xdr import u32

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
    """Half of a client id is the server's start time, and two ids show which half."""
    with closing(Connection(address, port, _TIMEOUT)) as connection:
        (one, scope), (other, _) = (Version4(connection).introduce() for _ in range(2))
    halves = (slice(0, 4), slice(4, 8))
    return Run(scope, b"".join(one[half] for half in halves if one[half] == other[half]))


def keeps_lock(mount: Mount, file: bytes, user: User, byte: int) -> bool:
    """Linux puts the mount's device number in the name of a lock's owner."""
    major, minor = map(int, mount.device.split(":"))
    owner = b"lock id:" + u32(major << 20 | minor)
    with closing(Connection(mount.address, mount.port, _TIMEOUT)) as connection:
        return Version4(secure(connection, 4, mount.security)).has_lock(file, user, byte, owner)
