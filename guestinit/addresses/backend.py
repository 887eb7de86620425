"""What a pass needs from an operating system, and what the backends share."""

import ipaddress
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Optional

from guestinit.addresses.model import IP, MAIN_TABLE, Assigned, Failure, Network, Route

IN_USE = "is using it on this network; it is attached once that host lets it go"

Use = tuple[Optional[str], str]  # the guest's address, and the server that mounts reach from it


class Backend(ABC):
    """Methods end within a deadline, and raise GuestinitError or OSError if nothing can be done."""

    # These change nothing and need no root.

    @abstractmethod
    def observe(self) -> Network: ...

    def is_whole(self, network: Network, wanted: Assigned) -> bool:
        """Whether it is attached, with everything that goes with it."""
        return wanted._replace(gateway=None) in network.addresses

    def warning(self, wanted: Assigned) -> Optional[str]:
        """What this system will not do for it."""
        return None

    @abstractmethod
    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: set[str], probe: bool
    ) -> set[Use]:
        """What mounts cannot do without, if these leave. Only `probe` needs root."""

    # These change things, and report what failed.

    @abstractmethod
    def attach(self, network: Network, batch: Sequence[Assigned]) -> dict[IP, Failure]:
        """Attaches, completes or restores. What fails may be left unfinished."""

    @abstractmethod
    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: set[str]
    ) -> dict[IP, Failure]: ...

    def sweep(self, network: Network, servers: set[str]) -> Optional[Failure]:
        """Removes what is ours and belongs to no address."""
        return None


def way_to(server: str, network: Network, without: Collection[Assigned] = ()) -> Optional[Route]:
    """The route to this one host, with its source, that the main table would give."""
    ip, gone = ipaddress.ip_address(server), {a.ip for a in without}
    staying = [
        a
        for a in sorted(network.addresses, key=lambda a: a.ours)
        if a not in without and a.ip.version == ip.version and not a.ip.is_link_local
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
        Route(a.address.network, a.link, source=a.ip, metric=1 << 32) for a in staying if a.link.up
    ]
    routes = [route for route in routes if ip in route.destination]
    route = min(routes, key=lambda r: (-r.destination.prefixlen, r.metric), default=None)
    if route is None or route.link is None or not staying:
        return None
    hop = route.gateway or ip
    nearest = min(staying, key=lambda a: (a.link != route.link, hop not in a.address.network))
    return Route(ipaddress.ip_network(ip), route.link, route.gateway, route.source or nearest.ip)
