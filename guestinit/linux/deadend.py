"""Routes that lead the kernel's NFS traffic for a redirected address nowhere.

A redirect translates each packet, which is then routed afresh. Once the firewall is flushed the
packet keeps this route, and so never reaches whoever has the old address.

The route keeps the real interface, because the administrator's firewall is shown the interface from
before the translation. Its gateway is nobody's, and has that interface's own hardware address.
"""

import errno
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from socket import AF_INET, AF_INET6, IPPROTO_TCP, AddressFamily
from typing import Any, NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import KERNEL_PORTS, PORTMAPPER_PORT, PROBE_PORTS, listed
from guestinit.runtime import routes
from guestinit.runtime.store import read_text

log = logging.getLogger(__name__)

TRANSLATED = 0x2000_0000  # a packet's mark, which takes it past the dead ends

_GATEWAYS = {AF_INET: "192.0.0.8", AF_INET6: "fe80::dead:2049"}  # the first is RFC 7600's dummy
_TABLE = 1_699_992_049
_PRIORITIES = _EXEMPT, _LOOK_UP, _GO_ON = 49, 50, 51  # of the rules
_KERNELS_OWN = 2  # a protocol whose routes and rules systemd-networkd leaves alone
_ETHERNET, _ON_LINK, _PERMANENT = 1, 4, 0x80
_ALREADY_SO = (errno.EEXIST, errno.ENOENT, errno.ESRCH, errno.ENODEV)


class _Route(NamedTuple):
    address: str
    link: int
    source: Optional[str]


class DeadEnds:
    def __init__(self, root: Path, vacated: Callable[[], Mapping[str, Collection[int]]]) -> None:
        """`vacated` gives the addresses that are redirected, each with its NFS ports."""
        self._root = root
        self._vacated = vacated
        self._lock = threading.Lock()
        self._may_exist = False
        self._warning = ""

    def keep(self) -> None:
        """A mount that can have none is still better off moved, so this only warns."""
        with self._lock:
            vacated = self._vacated()
            if not (vacated or self._may_exist or self._are_in_sight()):
                return
            self._may_exist = True
            try:
                lacking = _keep(vacated, {PORTMAPPER_PORT}.union(*vacated.values()))
                warning = lacking and f"no Ethernet interface leads to {listed(sorted(lacking))}"
                self._may_exist = bool(vacated)
            except GuestinitError as error:
                warning = str(error)
            if warning and warning != self._warning:
                log.warning("a firewall reload could send a mount to its old address: %s", warning)
            self._warning = warning or ""

    def _are_in_sight(self) -> bool:
        """Those of an earlier process, without the cost of loading pyroute2."""
        arp, ipv6 = (read_text(self._root / "proc/net" / name) for name in ("arp", "ipv6_route"))
        return (
            f"\n{_GATEWAYS[AF_INET]} " in arp
            or ip_address(_GATEWAYS[AF_INET6]).packed.hex() in ipv6
        )


def _keep(addresses: Collection[str], ports: Collection[int]) -> set[str]:
    """Makes these the only dead ends. Returns those that can have none, as behind a tunnel."""
    with _netlink() as kernel:
        wanted = {route for address in addresses if (route := _way_to(kernel, address))}
        for family in _GATEWAYS:
            ours = {route for route in wanted if routes.family(route.address) == family}
            _keep_family(kernel, family, ours, ports)
    return set(addresses) - {route.address for route in wanted}


@contextmanager
def _netlink() -> Iterator[Any]:
    from pyroute2 import IPRoute, NetlinkError  # few daemons ever need it, and it is large

    try:
        with IPRoute() as kernel:
            yield kernel
    except (NetlinkError, OSError) as error:
        raise GuestinitError(f"the kernel refused a route or rule: {error}") from error


def _way_to(kernel: Any, address: str) -> Optional[_Route]:
    if source := routes.source_for(address):
        (route,) = kernel.route("get", dst=address)
        (link,) = kernel.get_links(route.get_attr("RTA_OIF"))
        if link["ifi_type"] == _ETHERNET:
            return _Route(address, link["index"], source)
    return None


def _keep_family(
    kernel: Any, family: AddressFamily, wanted: set[_Route], ports: Collection[int]
) -> None:
    found = {
        _Route(*map(each.get_attr, ("RTA_DST", "RTA_OIF", "RTA_PREFSRC")))
        for each in kernel.route("dump", family=family)
        if (each["family"], each.get_attr("RTA_TABLE")) == (family, _TABLE)
    }
    nobody = {"family": family, "dst": _GATEWAYS[family]}
    table = {"family": family, "table": _TABLE, "proto": _KERNELS_OWN}
    way = {**table, "gateway": _GATEWAYS[family], "flags": _ON_LINK if family == AF_INET else 0}
    for index in {route.link for route in wanted}:
        itself = kernel.get_links(index)[0].get_attr("IFLA_ADDRESS")
        kernel.neigh("replace", ifindex=index, lladdr=itself, state=_PERMANENT, **nobody)
    for address, index, source in wanted - found:
        kernel.route("replace", dst=_host(address), oif=index, prefsrc=source, **way)
    for address in {route.address for route in found} - {route.address for route in wanted}:
        _change(kernel.route, "del", dst=_host(address), **table)
    for index in {route.link for route in found} - {route.link for route in wanted}:
        _change(kernel.neigh, "del", ifindex=index, **nobody)
    if wanted:
        for rule in _rules(ports):
            _change(kernel.rule, "add", family=family, protocol=_KERNELS_OWN, **rule)
    else:
        _remove_rules(kernel, family)


def _rules(ports: Collection[int]) -> Iterator[dict[str, object]]:
    """They choose what a redirect takes. A rule must be there before any that jumps to it."""
    local_tcp = {"iifname": "lo", "ip_proto": IPPROTO_TCP}
    exempt = {"priority": _EXEMPT, "action": "goto", "goto": _GO_ON}
    chosen = {"priority": _LOOK_UP, "action": "to_tbl", "table": _TABLE, **local_tcp}
    yield {"priority": _GO_ON, "action": "nop"}
    yield {**exempt, **local_tcp, "sport_range": f"{PROBE_PORTS[0]}:{PROBE_PORTS[-1]}"}
    yield {**exempt, "fwmark": TRANSLATED, "fwmask": TRANSLATED}
    yield {**chosen, "sport_range": f"{KERNEL_PORTS[0]}:{KERNEL_PORTS[-1]}"}
    yield from ({**chosen, "dport_range": f"{port}:{port}"} for port in sorted(ports))


def _remove_rules(kernel: Any, family: int) -> None:
    for rule in [*kernel.get_rules(family=family)]:
        priority, protocol = map(rule.get_attr, ("FRA_PRIORITY", "FRA_PROTOCOL"))
        if rule["family"] == family and protocol == _KERNELS_OWN and priority in _PRIORITIES:
            fields = {"priority": priority, "protocol": protocol, "action": rule["action"]}
            fields |= {"goto": _GO_ON} if priority == _EXEMPT else {}
            _change(kernel.rule, "del", family=family, **fields)


def _change(request: Any, how: str, **fields: object) -> None:
    from pyroute2 import NetlinkError

    try:
        request(how, **fields)
    except NetlinkError as error:
        if error.code not in _ALREADY_SO:
            raise


def _host(address: str) -> str:
    return f"{address}/{128 if ':' in address else 32}"
