"""The backend for native zones. The kernel itself detects duplicates and tells the neighbours.

An address of ours is a temporary address object with a name such as `net0/guestinit3`.
"""

import contextlib
import ipaddress
import re
import time
from collections.abc import Iterator, Sequence
from typing import Optional

from guestinit.addresses.backend import IN_USE, Backend, Use, way_to
from guestinit.addresses.model import EPHEMERAL, FLOATING, IP, Assigned, Failure, Link, Network
from guestinit.errors import GuestinitError
from guestinit.illumos.ipadm import run, show
from guestinit.runtime.routes import source_for

_OURS = re.compile(r"guestinit([0-9]{1,3})(e?)")
_CONNECTION = re.compile(r"^\s*(\S+)\.\d+\s+(\S+)\.\d+\s.*\b(?:ESTABLISHED|SYN_SENT)\b", re.M)
_DETECTION_TIME = 5


class Ipadm(Backend):
    def observe(self) -> Network:
        links = tuple(
            Link(name, up=state not in ("failed", "offline"), loopback=name.startswith("lo"))
            for name, state in show("show-if", "ifname,state")
            if state != "disabled"
        )
        return Network(links, tuple(assigned for assigned, _ in _addresses(links)))

    def warning(self, wanted: Assigned) -> Optional[str]:
        if wanted.gateway is None:
            return None
        return f"a native zone cannot route by source, so gateway {wanted.gateway} is not used"

    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: set[str], probe: bool
    ) -> set[Use]:
        """Nothing here can end the NFS client's connection, so it has to close by itself."""
        connected = _CONNECTION.findall(run("netstat", "-n", "-P", "tcp"))
        cut_off = {(source_for(s), s) for s in servers if not way_to(s, network, leaving)}
        return cut_off | {(source, server) for source, server in connected if server in servers}

    def attach(self, network: Network, batch: Sequence[Assigned]) -> dict[IP, Failure]:
        failures = {}
        for wanted in batch:
            try:
                _create(network, wanted)
            except GuestinitError as error:
                failures[wanted.ip] = Failure(str(error))
        end = time.monotonic() + _DETECTION_TIME
        while True:
            unfinished = {a.ip: state for a, state in _addresses(network.links) if not a.finished}
            if time.monotonic() > end or "tentative" not in unfinished.values():
                break
            time.sleep(0.2)
        for ip in (a.ip for a in batch if a.ip in unfinished and a.ip not in failures):
            if unfinished[ip] == "duplicate":
                failures[ip] = Failure(f"another host {IN_USE}", touched=False)
            else:
                failures[ip] = Failure(f"ipadm shows it as {unfinished[ip]}")
        return failures

    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: set[str]
    ) -> dict[IP, Failure]:
        failures = {}
        for held in batch:
            try:
                run("ipadm", "delete-addr", _name(held))
            except GuestinitError as error:
                failures[held.ip] = Failure(str(error))
        return failures


def _create(network: Network, wanted: Assigned) -> None:
    """It stays down until it is complete, so that one left by a kill can be recognised."""
    if held := network.ours(wanted.ip):
        run("ipadm", "delete-addr", _name(held))
    name = _name(wanted)
    run("ipadm", "create-addr", "-t", "-T", "static", "-d", "-a", str(wanted.address), name)
    # illumos starts its own connections from any address of a subnet that is not deprecated.
    if any(not a.ours and wanted.ip in a.address.network for a in network.addresses):
        run("ipadm", "set-addrprop", "-t", "-p", "deprecated=on", name)
    try:
        run("ipadm", "up-addr", "-t", name)
    except GuestinitError as error:
        if "Duplicate address" not in str(error):  # its state will say so
            raise


def _name(held: Assigned) -> str:
    return f"{held.link.name}/guestinit{held.slot}{'e' if held.kind == EPHEMERAL else ''}"


def _addresses(links: Sequence[Link]) -> Iterator[tuple[Assigned, str]]:
    for name, state, text in show("show-addr", "addrobj,state,addr"):
        on, _, label = name.partition("/")
        link = next((link for link in links if link.name == on), Link(on, up=False))
        with contextlib.suppress(ValueError):  # "?" stands for a lease that has not come yet
            held = Assigned(ipaddress.ip_interface(re.sub(r"%[^/]*|->.*", "", text)), link)
            if mark := _OURS.fullmatch(label):
                kind, finished = EPHEMERAL if mark[2] else FLOATING, state in ("ok", "inaccessible")
                held = held._replace(ours=True, slot=int(mark[1]), kind=kind, finished=finished)
            yield held, state
