"""The Linux backend: it reads and probes here, and has a worker process make the changes."""

import contextlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Optional

from guestinit.addresses.backend import IN_USE, Backend
from guestinit.addresses.linux import kernel, launcher, marks, neighbours, rerouting, steps
from guestinit.addresses.model import IP, Assigned, Failure, Network, Placed
from guestinit.errors import GuestinitError
from guestinit.linux import sockets


class Netlink(Backend):
    def __init__(self) -> None:
        self._rerouting = rerouting.Rerouting()

    def observe(self) -> Network:
        return kernel.observe()

    def intact(self, network: Network, placed: Placed) -> bool:
        return not steps.attach(network, placed)

    def attach(self, network: Network, batch: Sequence[Placed]) -> Mapping[IP, Failure]:
        _require_marks()
        failures: dict[IP, Failure] = {}
        for placed in batch:
            if placed.address.version == 6 and not _has_ipv6(placed.link):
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
        broken = launcher.perform_each({p.address.ip: steps.attach(network, p) for p in free})
        if broken:
            after = self.observe()
            half = [
                a
                for a in after.addresses
                if a.address.ip in broken and a.mark and not a.mark.finished
            ]
            self.detach(after, half, ())
        return {**failures, **broken}

    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: Collection[IP]
    ) -> Mapping[IP, Failure]:
        scripts = {a.address.ip: steps.detach(network, a, bool(servers)) for a in batch}
        failures = launcher.perform_each(scripts)
        self.sweep(self.observe(), servers)
        return failures

    def sweep(self, network: Network, servers: Collection[IP]) -> Optional[str]:
        routes, rules = steps.orphans(network)
        if not routes and not rules:
            return None
        # The NFS client would wait minutes on a connection whose address has gone.
        gone = {rule.source for rule in rules} - {a.address.ip for a in network.addresses}
        for connection in rerouting.nfs_connections(gone, servers):
            with contextlib.suppress(OSError):
                sockets.destroy(connection)
        return launcher.perform([steps.remove(network, routes, rules)])[0]

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: Collection[IP], probe: bool
    ) -> Mapping[Assigned, set[IP]]:
        return self._rerouting.stranded(network, leaving, servers, probe)


def _require_marks() -> None:
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < marks.OLDEST_KERNEL:
        raise GuestinitError(f"floating addresses need Linux 4.18 or later, and this is {release}")


def _has_ipv6(link: str) -> bool:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/net/ipv6/conf", link, "disable_ipv6").read_text().strip() == "0"
    return False
