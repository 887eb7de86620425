"""The programs that serve NFS, and the portmapper that tells their ports (RFC 1833)."""

import re
from contextlib import closing, suppress
from typing import NamedTuple

from guestinit.errors import GuestinitError
from guestinit.model import NFS_PORT, PORTMAPPER_PORT
from guestinit.nfs.dialect import NFS_PROGRAM
from guestinit.nfs.rpc import Connection
from guestinit.nfs.xdr import opaque, u32


class Program(NamedTuple):
    number: int
    version: int


PORTMAPPER = 100000
MOUNTD, LOCK_MANAGER, STATD = Program(100005, 3), Program(100021, 4), Program(100024, 1)
_GETPORT = _GETADDR = 3
_TCP, _UDP = 6, 17
_TIMEOUT = 2


class Portmapper(Connection):
    def port_of(self, program: Program, udp: bool = False) -> int:
        """0 if it is not registered."""
        if ":" not in self.address:
            arguments = u32(*program, _UDP if udp else _TCP, 0)
            return self.call(PORTMAPPER, 2, _GETPORT, arguments).u32() & 0xFFFF
        # Version 2 knows only IPv4, where a program may listen on another port.
        arguments = u32(*program) + opaque(b"udp6" if udp else b"tcp6") + opaque(b"") * 2
        universal = self.call(PORTMAPPER, 3, _GETADDR, arguments).opaque()
        port = re.search(rb"\.([0-9]{1,3})\.([0-9]{1,3})$", universal)
        return (int(port[1]) << 8 | int(port[2])) & 0xFFFF if port else 0


def at(address: str, timeout: float = _TIMEOUT) -> "closing[Portmapper]":
    return closing(Portmapper(address, PORTMAPPER_PORT, timeout))


def is_elsewhere(address: str, port: int, timeout: float) -> bool:
    """Whether it has NFS version 3 on another port than this, or on UDP alone."""
    with suppress(GuestinitError), at(address, timeout) as mapper:
        tcp = mapper.port_of(nfs := Program(NFS_PROGRAM, 3))
        return tcp != port if tcp else bool(mapper.port_of(nfs, udp=True))
    return False


def all_ports(address: str) -> frozenset[int]:
    """Raises SilentError if NFS's own takes no connection. Version 4 needs no portmapper."""
    Connection(address, NFS_PORT, _TIMEOUT).close()
    found = {NFS_PORT}
    with suppress(GuestinitError), at(address) as mapper:
        found.update(map(mapper.port_of, (MOUNTD, LOCK_MANAGER, STATD)))
    return frozenset(found - {0})
