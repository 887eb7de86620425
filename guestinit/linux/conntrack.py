"""Deletes the conntrack entries that would keep a redirect from translating a new connection.

The kernel's RPC client connects again from the same port, and so meets its last connection's entry.
That may have outlived its socket, so the entries are found in conntrack's own table.
"""

import socket
import struct
from collections.abc import Container, Iterator
from functools import cache, partial
from typing import NamedTuple

from guestinit.linux import netlink, sockets
from guestinit.nfs.ports import probe_ports
from guestinit.runtime import routes

_LIST, _DELETE = 0x101, 0x102
_FIRST_WAY, _WAY_BACK, _ID, _ZONE = 1, 2, 12, 18  # an entry's attributes
_ADDRESSES, _PORTS = 1, 2  # a way's
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3


class Entry(NamedTuple):
    source: tuple[str, int]  # as the first packet had them
    destination: tuple[str, int]
    reached: str  # where replies come from
    key: bytes  # by which the kernel finds it again


def forget(original: str, target: str, nfs: Container[sockets.Server]) -> None:
    """Those of the kernel's connections with `original` that do not lead to `target`."""
    behind = cache(partial(_behind, target))
    for entry in list(entries(original)):
        source, destination, reached, _ = entry
        if destination[0] == original:
            is_astray = reached != target and sockets.is_kernels(source[1], destination, nfs)
            is_astray = is_astray and (reached == original or reached not in behind())
        else:  # tracking that begins under a connection takes whoever speaks first for its client
            is_astray = source[0] == original and sockets.is_kernels(destination[1], source, nfs)
        if is_astray:
            delete(entry)


def leads(original: str, target: str) -> bool:
    """Whether any connection to `original`, other than a probe, has gone to `target`."""
    theirs = (entry for entry in entries(original) if entry.source[1] not in probe_ports())
    return any((entry.destination[0], entry.reached) == (original, target) for entry in theirs)


def entries(address: str) -> Iterator[Entry]:
    """Those for TCP in which this address appears. A busy host has very many others."""
    family = routes.family(address)
    packed, header = socket.inet_pton(family, address), struct.pack("B3x", family)
    for message in netlink.exchange(netlink.NETFILTER, _LIST, netlink.DUMP, header):
        fields = netlink.attributes(message[len(header) :]) if packed in message else {}
        if fields and (ends := _ends(family, fields[_FIRST_WAY])):
            (source, destination), ((reached, _), _) = ends, _ends(family, fields[_WAY_BACK])
            # The next entry for these ports may get the same id, but hears from another address.
            inward = _FIRST_WAY if source[0] == address else _WAY_BACK
            key = (netlink.attribute(k, fields[k]) for k in (inward, _ID, _ZONE) if k in fields)
            yield Entry(source, destination, reached, header + b"".join(key))


def delete(entry: Entry) -> None:
    list(netlink.exchange(netlink.NETFILTER, _DELETE, netlink.ACK, entry.key))


def _behind(address: str) -> set[str]:
    """Where the host's own translation has lately sent our probes of this address."""
    probes = (entry for entry in entries(address) if entry.source[1] in probe_ports())
    return {entry.reached for entry in probes if entry.destination[0] == address}


def _ends(family: int, way: bytes) -> list[tuple[str, int]]:
    """Its source and its destination, or nothing if it is not TCP."""
    parts = netlink.attributes(way)
    addresses, ports = netlink.attributes(parts[_ADDRESSES]), netlink.attributes(parts[_PORTS])
    if ports[_PROTOCOL][0] != socket.IPPROTO_TCP:
        return []
    hosts = (socket.inet_ntop(family, addresses[kind]) for kind in sorted(addresses))
    return list(zip(hosts, struct.unpack(">HH", ports[_SOURCE_PORT] + ports[_DESTINATION_PORT])))
