"""Gets version 3 locks back from a server that has restarted at another address than its first.

Such a server tells its clients' statd, which is watching the first address and ignores it. So the
locks would be lost in silence, unless somebody passes the news on during the grace period.
"""

import time
from contextlib import closing
from pathlib import Path

from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.rpc import Connection, UnavailableError
from guestinit.nfs.v3 import LOCK_MANAGER, find_port
from guestinit.nfs.xdr import Reader, opaque, u32, u64
from guestinit.runtime.store import read_text

_STATD = 100024
_STATD_FOLDERS = ("var/lib/nfs/sm", "var/lib/nfs/statd/sm")
_CANCEL, _NOTIFY = 3, 6
_GRACE_PERIOD = 4
_TIMEOUT = 2


def statd_name(system: Path, address: str) -> str:
    """statd files a server under the name that its address had then, and now knows no other."""
    for folder in _STATD_FOLDERS:
        for record in (system / folder).glob("*"):
            if address in read_text(record).split():
                return record.name
    return address


def reclaim_if_restarted(watched: str, address: str, root: bytes) -> bool:
    """`watched` is the name that statd knows the server by. True if the server is in grace."""
    if is_restarted := _is_in_grace(address, root):
        _announce_restart(watched)
    return is_restarted


def _is_in_grace(address: str, root: bytes) -> bool:
    """Cancels a request that was never made: harmless, and refused during the grace period.

    Ganesha looks at the handle first, so it must be a real one.
    """
    lock = opaque(b"guestinit") + opaque(root) + opaque(b"guestinit") + u32(0) + u64(0) * 2
    reply = _call(address, LOCK_MANAGER, 4, _CANCEL, opaque(b"ask") + u32(0, 0) + lock)
    reply.opaque()
    return reply.u32() == _GRACE_PERIOD


def _announce_restart(server: str) -> None:
    """Tells our own statd, which has the kernel reclaim its locks on that server."""
    state = int(time.time()) & 0x7FFFFFFF | 1  # any odd number but the last one will do
    _call("127.0.0.1", _STATD, 1, _NOTIFY, opaque(server.encode()) + u32(state))


def _call(address: str, program: int, version: int, procedure: int, arguments: bytes) -> Reader:
    with closing(Connection(address, PORTMAPPER_PORT, _TIMEOUT)) as portmapper:
        port = find_port(portmapper, program, version)
    if not port:
        raise UnavailableError(f"RPC program {program} is not running on {address}")
    with closing(Connection(address, port, _TIMEOUT)) as connection:
        return connection.call(program, version, procedure, arguments)
