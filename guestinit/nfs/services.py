"""Finds the TCP ports on which a server's NFS services listen."""

from contextlib import closing, suppress

from guestinit.errors import GuestinitError
from guestinit.model import NFS_PORT, PORTMAPPER_PORT
from guestinit.nfs.rpc import Connection
from guestinit.nfs.v3 import LOCK_MANAGER, find_port

_TIMEOUT = 2
_PROGRAMS = {100005: 3, LOCK_MANAGER: 4, 100024: 1}  # mountd and statd too, with their versions


def ports(address: str) -> frozenset[int]:
    """Raises SilentError if NFS's own takes no connection. Version 4 needs no portmapper."""
    Connection(address, NFS_PORT, _TIMEOUT).close()
    found = {NFS_PORT}
    with (
        suppress(GuestinitError),
        closing(Connection(address, PORTMAPPER_PORT, _TIMEOUT)) as mapper,
    ):
        found.update(find_port(mapper, *program) for program in _PROGRAMS.items())
    return frozenset(found - {0})
