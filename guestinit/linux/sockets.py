"""Lists and destroys TCP sockets through sock_diag, as `ss -K` does and pyroute2 cannot."""

import contextlib
import math
import socket
import struct
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from guestinit.linux import netlink
from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.ports import kernel_ports, probe_ports
from guestinit.runtime import routes

_LIST, _DESTROY = 20, 21
_ID_SIZE, _SYN_SENT = 48, 2
_INFO, _ATTRIBUTES_AT = 2, 72
_TCP_INFO = struct.Struct("=24xI16xI8xI8xI")  # unacked, last_data_sent, last_ack_recv and rtt
_SENDING_STATES = 1 << 1 | 1 << _SYN_SENT  # and ESTABLISHED
_OPEN_STATES = 0xFFF & ~(1 << 6 | 1 << 7 | 1 << 10)  # not TIME_WAIT, CLOSE or LISTEN

Server = tuple[str, int]  # an address, and its NFS port


@dataclass(frozen=True)
class Connection:
    source: str
    source_port: int
    destination: str
    port: int
    family: int
    socket_id: bytes  # holds the kernel's cookie, so a later socket on these ports is safe
    is_connecting: bool = False
    retries_in: float = field(default=0, compare=False)  # seconds; no part of which one it is


class Timing(NamedTuple):
    since_sent: float  # seconds
    since_heard: float
    round_trip: float


def connections() -> list[Connection]:
    return [
        _parse(message)
        for family in (socket.AF_INET, socket.AF_INET6)
        for message in _ask(_LIST, family, bytes(_ID_SIZE))
    ]


def destroy(connection: Connection) -> None:
    """Raises OSError on a kernel built without CONFIG_INET_DIAG_DESTROY."""
    list(_ask(_DESTROY, connection.family, connection.socket_id))


def awaiting_acknowledgement(family: int, port: int) -> Iterator[tuple[Connection, Timing]]:
    """The connections to this port with a packet, even the first, not acknowledged yet."""
    to_port = struct.pack(">HH", 0, port).ljust(_ID_SIZE, b"\0")
    for message in _ask(_LIST, family, to_port, _SENDING_STATES, 1 << _INFO - 1):
        info = netlink.attributes(message[_ATTRIBUTES_AT:]).get(_INFO, bytes(_TCP_INFO.size))
        segments, sent, heard, rtt = _TCP_INFO.unpack_from(info)
        if message[1] == _SYN_SENT:  # TCP keeps no times for it yet
            yield _parse(message), Timing(0, math.inf, 0)
        elif segments:
            yield _parse(message), Timing(sent / 1e3, heard / 1e3, rtt / 1e6)


def _parse(message: bytes) -> Connection:
    family, socket_id = message[0], message[4 : 4 + _ID_SIZE]
    source_port, port = struct.unpack_from(">HH", socket_id)
    size = 4 if family == socket.AF_INET else 16
    source, destination = (socket.inet_ntop(family, socket_id[at : at + size]) for at in (4, 20))
    (timer,) = struct.unpack_from("=I", message, 4 + _ID_SIZE)
    ends = source, source_port, destination, port
    return Connection(*ends, family, socket_id, message[1] == _SYN_SENT, timer / 1e3)


def _ask(
    kind: int, family: int, socket_id: bytes, states: int = _OPEN_STATES, extra: int = 0
) -> Iterator[bytes]:
    body = struct.pack("=BBBxI", family, socket.IPPROTO_TCP, extra, states) + socket_id
    flags = netlink.DUMP if kind == _LIST else netlink.ACK
    return netlink.exchange(netlink.SOCK_DIAG, kind, flags, body)


def is_kernels(source_port: int, peer: Server, nfs: Container[Server]) -> bool:
    """Whether a connection to a server's host is to its NFS, portmapper or lock manager."""
    is_rpc = peer in nfs or peer[1] == PORTMAPPER_PORT or source_port in kernel_ports()
    return is_rpc and source_port not in probe_ports()


def nfs_connections(servers: Iterable[Server]) -> list[Connection]:
    """The kernel's RPC connections to these servers."""
    nfs = set(servers)
    addresses = {address for address, _ in nfs}
    return [
        each
        for each in (connections() if nfs else ())
        if each.destination in addresses
        and is_kernels(each.source_port, (each.destination, each.port), nfs)
    ]


def established(servers: Iterable[Server]) -> list[Connection]:
    return [each for each in nfs_connections(servers) if not each.is_connecting]


def drop_nfs(servers: Iterable[Server]) -> None:
    drop(nfs_connections(servers))


def drop(doomed: Iterable[Connection]) -> None:
    """Makes the kernel connect afresh."""
    for connection in doomed:
        with contextlib.suppress(OSError):  # then it ends at TCP's own pace
            destroy(connection)


def drop_orphans(servers: Container[Server]) -> None:
    """Ends connections from an address that the guest has lost, which would hang for minutes."""
    ours = [each for each in connections() if (each.destination, each.port) in servers]
    lost = {source for source in {each.source for each in ours} if not routes.is_local(source)}
    drop_nfs((each.destination, each.port) for each in ours if each.source in lost)
