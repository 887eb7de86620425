"""Whether a version 3 server sees this guest at its own address, or through a NAT.

It knows a client's locks by that address alone, so behind a NAT they are not ours alone to free.
"""

import os
import posixpath
import socket
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from ipaddress import ip_address, ip_network
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import Mount, is_address
from guestinit.nfs import portmapper
from guestinit.nfs.portmapper import MOUNTD
from guestinit.nfs.rpc import Connection
from guestinit.nfs.v3 import Version3
from guestinit.nfs.xdr import opaque
from guestinit.runtime import routes

_MNT, _DUMP, _UMNT = 1, 2, 3
_TIMEOUT = 2


def doubt(mount: Mount) -> Optional[str]:
    """Why others may share the address that its server sees, if they may."""
    own, clients = routes.source_for(mount.address) or "", []
    with suppress(GuestinitError):
        clients = _clients(mount)
    return weigh(own, clients, _is_neighbour(own, mount.address))


def weigh(own: str, clients: Collection[Collection[str]], is_neighbour: bool) -> Optional[str]:
    """`clients` are those that the server lists for each path that we have just mounted."""
    without_us = sorted((hosts for hosts in clients if own not in hosts), key=len)
    if seen := next((hosts for hosts in without_us if all(map(is_address, hosts))), None):
        return f"the server sees this guest as {' or '.join(sorted(seen))}, and not as {own}"
    if is_neighbour or (clients and not without_us):
        return None
    return "the server is beyond a router, and does not say at which address it sees this guest"


def _clients(mount: Mount) -> list[set[str]]:
    """A server's list keeps old entries, so a few paths that nobody mounts are asked for too."""
    with portmapper.at(mount.address) as mapper:
        port = mapper.port_of(MOUNTD)
    export = os.fsencode(mount.export)
    paths = [export, *(posixpath.join(export, name) for name in _names(mount))]
    listed: dict[bytes, set[str]] = {}
    with closing(Connection(mount.address, port, _TIMEOUT)) as mountd:
        mountd.calls(*MOUNTD, _MNT, [*map(opaque, paths)])
        try:
            reply = mountd.call(*MOUNTD, _DUMP)
        finally:
            mountd.calls(*MOUNTD, _UMNT, [*map(opaque, paths)])
    while reply.u32():
        host = reply.opaque().decode(errors="replace").removeprefix("::ffff:")
        listed.setdefault(reply.opaque(), set()).add(host)
    return [listed[path] for path in paths if path in listed]


def _names(mount: Mount) -> Iterable[bytes]:
    with suppress(GuestinitError), closing(Connection(mount.address, mount.port, _TIMEOUT)) as nfs:
        server = Version3(nfs)
        names = server.names(server.open_export(mount.export)[0])
        return [name for name in names if name not in (b".", b"..")][:2]
    return ()


def _is_neighbour(own: str, address: str) -> bool:
    """Whether no router lies between."""
    if ":" in address:  # which ignores SO_DONTROUTE
        return bool(own) and ip_address(address) in ip_network(f"{own}/64", strict=False)
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)
        sock.connect((address, 9))
        return True
    return False
