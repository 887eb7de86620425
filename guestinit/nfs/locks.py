"""Calls to the services behind version 3 locks: the lock manager, and statd."""

import random
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.dialect import NULL
from guestinit.nfs.rpc import Connection, UnavailableError
from guestinit.nfs.v3 import LOCK_MANAGER, find_port
from guestinit.nfs.xdr import Reader, opaque, u32, u64
from guestinit.runtime.store import read_text

_STATD = 100024
_STATD_FOLDERS = ("var/lib/nfs/sm", "var/lib/nfs/statd/sm")
_CANCEL, _NOTIFY = 3, 6
_GRACE_PERIOD = 4
_TIMEOUT = 2


class Service(NamedTuple):
    address: str
    port: int
    program: int
    version: int

    def call(self, procedure: int = NULL, arguments: bytes = b"") -> Reader:
        with closing(Connection(self.address, self.port, _TIMEOUT)) as connection:
            return connection.call(self.program, self.version, procedure, arguments)


def lock_manager(address: str) -> Service:
    return _find("lock manager", address, LOCK_MANAGER, 4)


def statd(address: str) -> Service:
    return _find("statd", address, _STATD, 1)


def is_in_grace(manager: Service, root: bytes) -> bool:
    """Cancels a request that was never made: harmless, and refused during the grace period.

    Ganesha looks at the handle first, so it must be a real one.
    """
    lock = opaque(b"guestinit") + opaque(root) + opaque(b"guestinit") + u32(0) + u64(0) * 2
    reply = manager.call(_CANCEL, opaque(b"ask") + u32(0, 0) + lock)
    reply.opaque()
    return reply.u32() == _GRACE_PERIOD


def announce_restart(monitor: Service, host: str) -> None:
    """Told of a server, a client's statd has its locks reclaimed. Told of a client, a server's
    statd has all its locks freed."""
    state = random.getrandbits(31) | 1  # any odd number but the last one will do
    monitor.call(_NOTIFY, opaque(host.encode()) + u32(state))
    monitor.call()  # it passes the news on after it replies, and before it takes another call


def monitored(system: Path) -> dict[str, str]:
    """From the first lock on, Linux's statd has a file for the server, under the name that its
    address had then, and knows it by no other."""
    records = (file for folder in _STATD_FOLDERS for file in (system / folder).glob("*"))
    return {word: record.name for record in records for word in read_text(record).split()}


def reclaim(system: Path, address: str) -> None:
    """Has the kernel ask again for its locks on the server that it believes to be there."""
    announce_restart(statd("127.0.0.1"), monitored(system).get(address, address))


def _find(name: str, address: str, program: int, version: int) -> Service:
    with closing(Connection(address, PORTMAPPER_PORT, _TIMEOUT)) as portmapper:
        if port := find_port(portmapper, program, version):
            return Service(address, port, program, version)
    raise UnavailableError(f"no {name} is running on {address}")
