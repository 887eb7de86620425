"""The Linux backend: it probes here, and has a worker process read the network and change it."""

import os
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Optional, TypeVar

from cachetools import TTLCache

from guestinit.addresses.backend import IN_USE, Backend, Use, way_to
from guestinit.addresses.linux import neighbours, steps
from guestinit.addresses.model import IP, Assigned, Failure, Network, Route, Rule
from guestinit.errors import GuestinitError
from guestinit.linux import machine, sockets, subscriptions
from guestinit.model import NFS_PORT
from guestinit.runtime import child, jobs
from guestinit.runtime.routes import source_for
from guestinit.runtime.store import read_text

K = TypeVar("K")

WORKER = "guestinit.addresses.linux.worker:main"
_READER = "guestinit.addresses.linux.worker:observe"
_WORKER_TIME = 30
_CONNECT_TIME = 1.5  # long enough for one lost SYN
_DOUBT = 8  # seconds for which a failed way is not tried again: each try wakes the agent


class Netlink(Backend):
    def __init__(self) -> None:
        self._changes = subscriptions.network()
        self._network: Optional[Network] = None
        self._failed: TTLCache[Route, bool] = TTLCache(4096, _DOUBT)

    def observe(self) -> Network:
        """Starting the worker is dear, so only once the kernel has told of a change."""
        if self._changes.has_news() or self._network is None:
            self._network = None
            self._network = child.call_fresh("reading addresses", _WORKER_TIME, _READER, None)
        return self._network

    def is_whole(self, network: Network, wanted: Assigned) -> bool:
        return not steps.attach(network, wanted)

    def attach(self, network: Network, batch: Sequence[Assigned]) -> dict[IP, Failure]:
        if machine.kernel_version() < steps.OLDEST_KERNEL:
            release = os.uname().release
            raise GuestinitError(f"floating addresses need Linux 4.18 or later, not {release}")
        checks = {wanted.ip: jobs.submit(partial(_obstacle, network, wanted)) for wanted in batch}
        obstacles = {ip: reason for ip, check in checks.items() if (reason := check.result())}
        failures = perform({a.ip: steps.attach(network, a) for a in batch if a.ip not in obstacles})
        return failures | {ip: Failure(reason, touched=False) for ip, reason in obstacles.items()}

    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: set[str]
    ) -> dict[IP, Failure]:
        failures = perform({held.ip: steps.detach(network, held, bool(servers)) for held in batch})
        self.sweep(self.observe(), servers)
        return failures

    def sweep(self, network: Network, servers: set[str]) -> Optional[Failure]:
        if not (orphans := steps.orphans(network)):
            return None
        # The NFS client would wait minutes on a connection whose address has gone.
        recorded = {str(thing.source) for thing in orphans if isinstance(thing, Rule)}
        sockets.drop(_nfs_connections(recorded - {str(a.ip) for a in network.addresses}, servers))
        return perform({"": [steps.Step("del", thing) for thing in orphans]}).get("")

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: set[str], probe: bool
    ) -> set[Use]:
        sources = {str(held.ip) for held in leaving}
        open_ = _nfs_connections(sources, servers)
        uses = {(source_for(server), server) for server in servers}
        uses |= {(c.source, c.destination) for c in open_ if c.destination in servers}
        ways = {to: way_to(to, network, leaving) for source, to in uses if source in sources}
        if probe and open_ and not _can_destroy(open_[0]):
            ways |= {c.destination: None for c in open_}
        untried = {server: way for server, way in ways.items() if way and way not in self._failed}
        if probe and untried:
            self.sweep(network, servers)  # of any diversion that a kill has left
            self._failed.update(dict.fromkeys(_dead_ways(network, untried, open_), True))
        lost = {server for server, way in ways.items() if way is None or way in self._failed}
        return {(source, server) for source, server in uses if server in lost}


def perform(scripts: Mapping[K, Sequence[steps.Step]]) -> dict[K, Failure]:
    """The failures. A script stops at its first."""
    try:
        work = [*scripts.values()]
        errors = child.call_fresh("changing addresses", _WORKER_TIME, WORKER, work) if work else []
    except GuestinitError as error:
        errors = [str(error)] * len(scripts)
    return {key: Failure(error) for key, error in zip(scripts, errors) if error}


def _obstacle(network: Network, wanted: Assigned) -> Optional[str]:
    link, ip = wanted.link, wanted.ip
    if ip.version == 6 and read_text(f"/proc/sys/net/ipv6/conf/{link.name}/disable_ipv6") != "0":
        return f"IPv6 is off on {link.name}"
    try:
        holder = None if network.ours(ip) else neighbours.find_holder(link, ip)
    except OSError as error:
        return f"cannot check whether it is in use: {error.strerror}"
    return holder and f"{holder} {IN_USE}"


def _dead_ways(
    network: Network, ways: Mapping[str, Route], open_: Sequence[sockets.Connection]
) -> set[Route]:
    """A route proves little, since a default route leads everywhere. A connection does."""

    def is_hidden(server: str, way: Route) -> bool:
        present = way_to(server, network)
        return not present or (present.link, present.gateway) != (way.link, way.gateway)

    def connect(server: str, port: int, way: Route) -> Route:
        with socket.create_connection((server, port), _CONNECT_TIME, (str(way.source), 0)):
            return way

    unrouted = perform({to: steps.divert(way) for to, way in ways.items() if is_hidden(to, way)})
    attempts = [
        jobs.submit(partial(connect, server, port, ways[server]))
        for server in ways.keys() - unrouted.keys()
        for port in {NFS_PORT, *(c.port for c in open_ if c.destination == server)}
    ]
    return {*ways.values()} - {attempt.result() for attempt in attempts if not attempt.exception()}


def _nfs_connections(sources: Collection[str], servers: set[str]) -> list[sockets.Connection]:
    """The port counts too, since a redirected mount's socket still names the old server."""
    return [
        c
        for c in (sockets.connections() if sources else ())
        if c.source in sources and (c.port == NFS_PORT or c.destination in servers)
    ]


def _can_destroy(like: sockets.Connection) -> bool:
    """Asks the kernel to destroy a socket that cannot exist."""
    try:
        sockets.destroy(replace(like, socket_id=bytes(len(like.socket_id))))
    except OSError:
        return False
    return True
