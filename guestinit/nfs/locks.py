"""Gets version 3 locks back from a server that restarted as it moved.

Such a server tells its clients' statd, which is watching the old address and ignores it. So the
locks would be lost in silence, unless somebody passes the news on during the grace period.
"""

import time
from collections.abc import Collection
from contextlib import closing
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.rpc import Connection, UnavailableError
from guestinit.nfs.v3 import LOCK_MANAGER, find_port
from guestinit.nfs.xdr import Reader, opaque, u32, u64

_STATD = 100024
_CANCEL, _NOTIFY = 3, 6
_GRACE_PERIOD = 4
_PATIENCE = 2


def reclaim_if_restarted(watched: Collection[str], address: str) -> Optional[str]:
    """`watched` are the addresses that statd knows the server by. Returns any remark."""
    try:
        if not _is_in_grace(address):
            return None
        for server in watched:
            _announce_restart(server)
    except GuestinitError as error:
        return f"version 3 locks are lost if the server restarted, or else never released: {error}"
    return "the server has restarted, so its version 3 locks are being reclaimed"


def _is_in_grace(address: str) -> bool:
    """Cancels a request that was never made: harmless, and refused during the grace period."""
    lock = opaque(b"guestinit") + opaque(bytes(8)) + opaque(b"guestinit") + u32(0) + u64(0) * 2
    reply = _call(address, LOCK_MANAGER, 4, _CANCEL, opaque(b"ask") + u32(0, 0) + lock)
    reply.opaque()
    return reply.u32() == _GRACE_PERIOD


def _announce_restart(server: str) -> None:
    """Tells our own statd, which has the kernel reclaim its locks on that server."""
    state = int(time.time()) & 0x7FFFFFFF | 1  # any odd number but the last one will do
    _call("127.0.0.1", _STATD, 1, _NOTIFY, opaque(server.encode()) + u32(state))


def _call(address: str, program: int, version: int, procedure: int, arguments: bytes) -> Reader:
    with closing(Connection(address, PORTMAPPER_PORT, _PATIENCE)) as portmapper:
        port = find_port(portmapper, program, version)
    if not port:
        raise UnavailableError(f"RPC program {program} is not running on {address}")
    with closing(Connection(address, port, _PATIENCE)) as connection:
        return connection.call(program, version, procedure, arguments)
