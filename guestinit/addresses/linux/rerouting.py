"""Whether mounts have another way to their servers than through an address that is leaving."""

import ipaddress
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Optional

from cachetools import TTLCache

from guestinit.addresses import ways
from guestinit.addresses.linux import launcher, marks, steps
from guestinit.addresses.model import IP, Assigned, Network
from guestinit.addresses.ways import Way
from guestinit.linux import sockets
from guestinit.model import NFS_PORT
from guestinit.runtime import jobs

_CONNECT_TIME = 1.5  # long enough for one lost SYN
_DOUBT = 8  # seconds for which a failed way is not tried again: each try wakes the agent


class Rerouting:
    def __init__(self) -> None:
        self._failed: TTLCache[Way, bool] = TTLCache(4096, _DOUBT)

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: Collection[IP], probe: bool
    ) -> Mapping[Assigned, set[IP]]:
        if not leaving or not servers:
            return {}
        owners = {str(held.address.ip): held for held in leaving}
        open_ = nfs_connections({held.address.ip for held in leaving}, servers)
        uses = {(ways.present_source(server), server) for server in servers}
        uses |= {(c.source, ipaddress.ip_address(c.destination)) for c in open_}
        used = {(owners[ip], server) for ip, server in uses if ip in owners and server in servers}
        others = {server: ways.find(network, server, leaving) for _, server in used}
        if probe:
            if open_ and not _can_destroy(open_[0]):
                others.update({ipaddress.ip_address(c.destination): None for c in open_})
            self._try(network, [way for way in others.values() if way], open_)
        stranded: dict[Assigned, set[IP]] = {}
        for held, server in used:
            if others[server] is None or others[server] in self._failed:
                stranded.setdefault(held, set()).add(server)
        return stranded

    def _try(
        self, network: Network, others: Sequence[Way], open_: Sequence[sockets.Connection]
    ) -> None:
        """A route proves little, since a default route leads everywhere. A connection does."""
        untried = [way for way in others if way not in self._failed]
        hidden = [way for way in untried if _hop(ways.find(network, way.server)) != _hop(way)]
        stale = [route for route in network.routes if route.table == marks.number(marks.PROBE_SLOT)]
        if hidden and stale:
            diversions = [rule for rule in network.rules if rule.destination]
            launcher.perform({"": steps.remove(network, stale, diversions)})
        unrouted = launcher.perform({way: steps.divert(network, way) for way in hidden})
        attempts = [
            (way, port)
            for way in untried
            for port in {NFS_PORT, *(c.port for c in open_ if c.destination == str(way.server))}
            if way not in unrouted
        ]
        self._failed.update(dict.fromkeys({*untried} - _connect(attempts), True))


def _hop(way: Optional[Way]) -> Optional[tuple[str, Optional[IP]]]:
    return (way.link, way.gateway) if way else None


def _connect(attempts: Sequence[tuple[Way, int]]) -> set[Way]:
    """The ways by which a connection was made to one of the ports."""

    def connect(way: Way, port: int) -> Way:
        with socket.create_connection((str(way.server), port), _CONNECT_TIME, (str(way.source), 0)):
            return way

    outcomes = [jobs.submit(partial(connect, *attempt)) for attempt in attempts]
    return {outcome.result() for outcome in outcomes if not outcome.exception()}


def nfs_connections(sources: Collection[IP], servers: Collection[IP]) -> list[sockets.Connection]:
    """The port counts too, since a redirected mount's socket still names the old server."""
    return [
        c
        for c in (sockets.connections() if sources else ())
        if ipaddress.ip_address(c.source) in sources
        and (c.port == NFS_PORT or ipaddress.ip_address(c.destination) in servers)
    ]


def _can_destroy(like: sockets.Connection) -> bool:
    """Asks the kernel to destroy a socket that cannot exist."""
    try:
        sockets.destroy(replace(like, socket_id=bytes(len(like.socket_id))))
    except OSError:
        return False
    return True
