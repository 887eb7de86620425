"""Finds out why an address does not answer, which a probe has no time for."""

import errno
import socket
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, Optional

from guestinit.model import OWN_FIREWALL, PORTMAPPER_PORT
from guestinit.nfs import rpc
from guestinit.runtime import jobs, routes

_TIMEOUT = 4  # a neighbour that is not there takes 3 s to give up on
_NO_ROUTE = (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL)
_DISCARD_PORT = 9


class Obstacle(NamedTuple):
    cause: Literal["no-route", "no-answer", "filtered-port", "closed-port"]
    detail: str


def diagnose(address: str, nfs_port: int) -> Optional[Obstacle]:
    """None if the NFS port and the portmapper's both take a connection."""
    ports = (nfs_port, PORTMAPPER_PORT, _DISCARD_PORT)
    attempts = [jobs.submit(partial(_connect, address, port)) for port in ports]
    nfs, portmapper, other = (attempt.result() for attempt in attempts)
    if nfs in _NO_ROUTE:
        return Obstacle("no-route", "this guest has no route to it")
    port, code = (nfs_port, nfs) if nfs else (PORTMAPPER_PORT, portmapper)
    if not code:
        return None
    if is_ours := rpc.is_blocked_here(address, port):
        return Obstacle("filtered-port", OWN_FIREWALL)
    if code == errno.ECONNREFUSED:
        return Obstacle("closed-port", f"nothing listens on port {port}, or a firewall rejects it")
    if is_ours is None and _drops_datagrams(address):  # the nearest that others than root can ask
        return Obstacle("filtered-port", OWN_FIREWALL)
    if {0, errno.ECONNREFUSED} & {nfs, portmapper, other}:
        return Obstacle("filtered-port", f"the host is up, but a firewall blocks port {port}")
    if code == errno.EHOSTUNREACH:
        return Obstacle("no-answer", "no host has that address, or a firewall rejects every port")
    return Obstacle("no-answer", "its host is down, or a firewall drops every packet")


def _connect(address: str, port: int) -> int:
    try:
        rpc.connect(address, port, _TIMEOUT).close()
    except OSError as error:
        return error.errno or errno.ETIMEDOUT
    return 0


def _drops_datagrams(address: str) -> bool:
    """Linux tells the sender of a datagram that its own firewall has dropped it."""
    with suppress(OSError), socket.socket(routes.family(address), socket.SOCK_DGRAM) as sock:
        return rpc.is_dropped(sock, b"", address, _DISCARD_PORT)
    return False
