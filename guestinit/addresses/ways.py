"""How the guest reaches a server, now or once some of its addresses have gone."""

import socket
from collections.abc import Collection
from typing import NamedTuple, Optional

from guestinit.addresses.model import IP, MAIN_TABLE, Assigned, Network, Route
from guestinit.model import NFS_PORT

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


class Way(NamedTuple):
    server: IP
    source: IP
    link: str
    gateway: Optional[IP] = None


def find(network: Network, server: IP, without: Collection[Assigned] = ()) -> Optional[Way]:
    """The way that the main routing table would give."""
    gone = {a.address.ip for a in without}
    staying = [
        a
        for a in sorted(network.addresses, key=lambda a: a.mark is not None)
        if a not in without and a.address.version == server.version and not a.address.is_link_local
    ]

    def is_lost(route: Route) -> bool:
        """It names a leaving address, or its gateway is a neighbour of leaving addresses only."""
        beside = [
            a
            for a in network.addresses
            if route.gateway and a.link == route.link and route.gateway in a.address.network
        ]
        return route.source in gone or (bool(beside) and all(a in without for a in beside))

    routes = [r for r in network.routes if r.table == MAIN_TABLE and not is_lost(r)]
    routes += [
        Route(a.address.network, a.link, source=a.address.ip, metric=1 << 32)
        for a in staying
        if network.link(a.link).up
    ]
    routes = [route for route in routes if server in route.destination]
    route = min(routes, key=lambda r: (-r.destination.prefixlen, r.metric), default=None)
    if route is None or route.link is None or not staying:
        return None
    hop = route.gateway or server
    nearest = min(staying, key=lambda a: (a.link != route.link, hop not in a.address.network))
    return Way(server, route.source or nearest.address.ip, route.link, route.gateway)


def present_source(server: IP) -> Optional[str]:
    """The address that the kernel would give a new connection. Nothing is sent."""
    try:
        with socket.socket(FAMILIES[server.version], socket.SOCK_DGRAM) as sock:
            sock.connect((str(server), NFS_PORT))
            return str(sock.getsockname()[0])
    except OSError:
        return None
