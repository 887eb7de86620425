"""The backend for native zones. The kernel itself detects duplicates and tells the neighbours.

An address of ours is a temporary address object with a name such as `net0/guestinit3`.
"""

import contextlib
import ipaddress
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Optional

from guestinit.addresses import ways
from guestinit.addresses.backend import IN_USE, Backend
from guestinit.addresses.model import (
    EPHEMERAL,
    FLOATING,
    IP,
    Assigned,
    Failure,
    Link,
    Mark,
    Network,
    Placed,
)
from guestinit.errors import GuestinitError
from guestinit.illumos.ipadm import run, show

_OURS = re.compile(r"guestinit([0-9]{1,3})(e?)")
_CONNECTION = re.compile(r"^\s*(\S+)\.\d+\s+(\S+)\.\d+\s.*\b(ESTABLISHED|SYN_SENT)\b", re.MULTILINE)
_DETECTION_TIME = 5


class Ipadm(Backend):
    def observe(self) -> Network:
        links = (
            Link(name, up=state not in ("failed", "offline"), loopback=name.startswith("lo"))
            for name, state in show("show-if", "ifname,state")
            if state != "disabled"
        )
        return Network(tuple(links), tuple(assigned for assigned, _ in _addresses()))

    def warning(self, gateway: Optional[IP]) -> Optional[str]:
        if gateway is None:
            return None
        return f"a native zone cannot route by source, so gateway {gateway} is not used"

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: Collection[IP], probe: bool
    ) -> Mapping[Assigned, set[IP]]:
        """Nothing here can end the NFS client's connection, so it has to close by itself."""
        if not leaving or not servers:
            return {}
        uses = {match[:2] for match in _CONNECTION.findall(run("netstat", "-n", "-P", "tcp"))}
        uses |= {
            (ways.present_source(server), str(server))
            for server in servers
            if not ways.find(network, server, leaving)
        }
        lost = {a: {s for s in servers if (str(a.address.ip), str(s)) in uses} for a in leaving}
        return {held: found for held, found in lost.items() if found}

    def attach(self, network: Network, batch: Sequence[Placed]) -> Mapping[IP, Failure]:
        failures, started = {}, {}
        for placed in batch:
            try:
                _create(network, placed)
                started[placed.address.ip] = placed
            except GuestinitError as error:
                failures[placed.address.ip] = Failure(str(error))
        end = time.monotonic() + _DETECTION_TIME
        while True:
            found = [(a, state) for a, state in _addresses() if a.mark]
            if time.monotonic() > end or all(state != "tentative" for _, state in found):
                break
            time.sleep(0.2)
        for held, state in found:
            if held.address.ip in started and state == "duplicate":
                failures[held.address.ip] = Failure(f"another host {IN_USE}", touched=False)
            elif held.address.ip in started and state != "ok":
                failures[held.address.ip] = Failure(f"ipadm shows it as {state}")
        half = [held for held, state in found if held.address.ip in failures and state != "ok"]
        self.detach(network, half, ())
        return failures

    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: Collection[IP]
    ) -> Mapping[IP, Failure]:
        failures = {}
        for held in batch:
            try:
                run("ipadm", "delete-addr", _name(held))
            except GuestinitError as error:
                failures[held.address.ip] = Failure(str(error))
        return failures


def _create(network: Network, placed: Placed) -> None:
    """It stays down until it is complete, so that one left by a kill can be recognised."""
    if held := network.ours(placed.address.ip):
        run("ipadm", "delete-addr", _name(held))
    name = _name(Assigned(placed.address, placed.link, Mark(placed.slot, placed.kind)))
    run("ipadm", "create-addr", "-t", "-T", "static", "-d", "-a", str(placed.address), name)
    # illumos starts its own connections from any address of a subnet that is not deprecated.
    if any(not a.mark and placed.address.ip in a.address.network for a in network.addresses):
        run("ipadm", "set-addrprop", "-t", "-p", "deprecated=on", name)
    try:
        run("ipadm", "up-addr", "-t", name)
    except GuestinitError as error:
        if "Duplicate address" not in str(error):  # its state will say so
            raise


def _name(held: Assigned) -> str:
    assert held.mark
    return f"{held.link}/guestinit{held.mark.slot}{'e' if held.mark.kind == EPHEMERAL else ''}"


def _addresses() -> Iterator[tuple[Assigned, str]]:
    for name, state, text in show("show-addr", "addrobj,state,addr"):
        link, _, label = name.partition("/")
        ours = _OURS.fullmatch(label)
        finished = state in ("ok", "inaccessible")
        mark = Mark(int(ours[1]), EPHEMERAL if ours[2] else FLOATING, finished) if ours else None
        with contextlib.suppress(ValueError):  # "?" stands for a lease that has not come yet
            address = ipaddress.ip_interface(re.sub(r"%[^/]*|->.*", "", text))
            yield Assigned(address, link, mark), state
