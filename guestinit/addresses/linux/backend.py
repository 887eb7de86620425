"""The Linux backend: it probes here, and has a worker process read the network and change it."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Optional

from guestinit.addresses.backend import IN_USE, Backend
from guestinit.addresses.linux import launcher, marks, neighbours, rerouting, steps
from guestinit.addresses.model import IP, Assigned, Failure, Network, Placed
from guestinit.errors import GuestinitError
from guestinit.linux import machine, sockets, subscriptions
from guestinit.runtime.store import read_text


class Netlink(Backend):
    def __init__(self) -> None:
        self._rerouting = rerouting.Rerouting()
        self._changes = subscriptions.network()
        self._network: Optional[Network] = None

    def observe(self) -> Network:
        """Starting the worker is dear, so only once the kernel has told of a change."""
        if self._changes.has_news() or self._network is None:
            self._network = None
            self._network = launcher.observe()
        return self._network

    def intact(self, network: Network, placed: Placed) -> bool:
        return not steps.attach(network, placed)

    def attach(self, network: Network, batch: Sequence[Placed]) -> Mapping[IP, Failure]:
        if machine.kernel_version() < marks.OLDEST_KERNEL:
            release = os.uname().release
            raise GuestinitError(f"floating addresses need Linux 4.18 or later, not {release}")
        failures: dict[IP, Failure] = {}
        for placed in batch:
            switch = Path("/proc/sys/net/ipv6/conf", placed.link, "disable_ipv6")
            if placed.address.version == 6 and read_text(switch) != "0":
                failures[placed.address.ip] = Failure(f"IPv6 is off on {placed.link}", False)
        new = [
            (network.link(placed.link), placed.address.ip)
            for placed in batch
            if placed.address.ip not in failures and not network.ours(placed.address.ip)
        ]
        try:
            holders = neighbours.find_holders(new)
        except OSError as error:
            reason = f"cannot check whether it is in use: {error.strerror}"
            failures.update({ip: Failure(reason, touched=False) for _, ip in new})
        else:
            failures.update({ip: Failure(f"{who} {IN_USE}", False) for ip, who in holders.items()})
        free = [placed for placed in batch if placed.address.ip not in failures]
        broken = launcher.perform({p.address.ip: steps.attach(network, p) for p in free})
        if broken:
            after = self.observe()
            unfinished = [a for a in after.addresses if a.mark and not a.mark.finished]
            self.detach(after, [a for a in unfinished if a.address.ip in broken], ())
        return {**failures, **broken}

    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: Collection[IP]
    ) -> Mapping[IP, Failure]:
        scripts = {a.address.ip: steps.detach(network, a, bool(servers)) for a in batch}
        failures = launcher.perform(scripts)
        self.sweep(self.observe(), servers)
        return failures

    def sweep(self, network: Network, servers: Collection[IP]) -> Optional[str]:
        routes, rules = steps.orphans(network)
        if not routes and not rules:
            return None
        # The NFS client would wait minutes on a connection whose address has gone.
        gone = {rule.source for rule in rules} - {a.address.ip for a in network.addresses}
        sockets.drop(rerouting.nfs_connections(gone, servers))
        failure = launcher.perform({"": steps.remove(network, routes, rules)}).get("")
        return failure.reason if failure else None

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: Collection[IP], probe: bool
    ) -> Mapping[Assigned, set[IP]]:
        return self._rerouting.stranded(network, leaving, servers, probe)
