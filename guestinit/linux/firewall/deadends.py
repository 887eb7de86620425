"""Routes that lead the kernel's NFS traffic for an address nowhere, and outlast a flushed firewall.

A redirect translates each packet, which is then routed afresh. Without the redirect the packet
keeps this route, and so never reaches whoever has the old address.

The route keeps the real interface, because the administrator's firewall is shown the interface from
before the translation. Its gateway is nobody's, and has that interface's own hardware address.

They are set with `ip`. Under emulation pyroute2 took seconds to load, which held up other moves.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

from guestinit.errors import GuestinitError
from guestinit.linux.firewall import nft
from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.ports import kernel_ports, probe_ports
from guestinit.runtime import child, routes
from guestinit.runtime.store import read_text

Ends = Mapping[str, Collection[int]]  # addresses, each with its NFS ports

TABLE = 1_699_992_049
_GATEWAYS = {"ip": "192.0.0.8", "ip6": "fe80::dead:2049"}  # the first is RFC 7600's dummy
_PASS = 0x2000_0000  # a packet's mark
_EXEMPT, _LOOK_UP, _GO_ON = 49, 50, 51  # the rules' priorities
_LASTING = "protocol kernel"  # whose routes and rules systemd-networkd leaves alone
_ETHERNET = "1"
_TIMEOUT = 10


class _Route(NamedTuple):
    address: str
    link: str
    source: str


def render_passes(table: str, ends: Ends) -> str:
    """A table that takes the traffic for these addresses past the dead ends, while it exists."""
    lines = [f"table {table} {{", "chain output { type route hook output priority -150;"]
    for address, ports in sorted(ends.items()):
        theirs = ", ".join(map(str, sorted({*ports, PORTMAPPER_PORT})))
        for traffic in (f"dport {{ {theirs} }}", f"sport {nft.span(kernel_ports())}"):
            match = f"{nft.family(address)} daddr {address} tcp {traffic}"
            lines.append(f"{match} meta mark set meta mark | {_PASS}")
    return "\n".join([*lines, "}", "}", ""])


def families_in_use(root: Path) -> set[str]:
    """Without running a program."""
    signs = {
        "ip": ("arp", f"\n{_GATEWAYS['ip']} "),
        "ip6": ("ipv6_route", ip_address(_GATEWAYS["ip6"]).packed.hex()),
    }
    return {ip for ip, (file, sign) in signs.items() if sign in read_text(root / "proc/net" / file)}


def keep(root: Path, family: str, ends: Ends) -> set[str]:
    """Makes these a family's only ones. Returns the addresses left without, as behind a tunnel."""
    gateway = _GATEWAYS[family]
    # To ask for a table that was never used is an error.
    shown = ["rule show", f"route show table all via {gateway}", f"neighbour show to {gateway}"]
    shown += [f"route get {address}" for address in ends if routes.source_for(address)]
    rules, present, neighbours, *ways = map(json.loads, _ip(family, shown).splitlines())
    usual = (_route(way) for (way,) in ways)
    wanted = {route for route in usual if read_text(_link(root, route.link) / "type") == _ETHERNET}
    links = {route.link for route in wanted}
    known = {each["dev"] for each in neighbours if each.get("state") == ["PERMANENT"]}
    ports = {PORTMAPPER_PORT}.union(*ends.values()) if wanted else set()
    changes = [
        *(
            f"neighbour replace {gateway} dev {link} nud permanent "
            f"lladdr {read_text(_link(root, link) / 'address')}"
            for link in links - known
        ),
        *_route_changes(gateway, {*map(_route, present)}, wanted),
        *(f"neighbour delete {gateway} dev {link}" for link in known - links),
        *_rule_changes(rules, ports),
    ]
    if changes:
        _ip(family, changes)
    return ends.keys() - {route.address for route in wanted}


def _route_changes(gateway: str, found: set[_Route], wanted: set[_Route]) -> Iterator[str]:
    way = f"via {gateway}" if ":" in gateway else f"via {gateway} onlink"
    for address, link, source in wanted - found:
        yield f"route replace {address} {way} dev {link} src {source} table {TABLE} {_LASTING}"
    for address in {route.address for route in found} - {route.address for route in wanted}:
        yield f"route delete {address} table {TABLE}"


def _rule_changes(rules: Iterable[Mapping[str, Any]], ports: set[int]) -> Iterator[str]:
    """The rules choose what a redirect takes."""
    priorities = _EXEMPT, _LOOK_UP, _GO_ON
    ours = [r for r in rules if r["priority"] in priorities and r.get("protocol") == "kernel"]
    wanted = [*_rules(ports)] if ports else []
    is_same = len(ours) == len(wanted) and ports == {r["dport"] for r in ours if "dport" in r}
    spans = {f"{r['sport_start']}-{r['sport_end']}" for r in ours if "sport_start" in r}
    if not (is_same and spans <= {nft.span(kernel_ports()), nft.span(probe_ports())}):
        yield from (f"rule delete priority {rule['priority']} {_LASTING}" for rule in ours)
        yield from (f"rule add priority {rule} {_LASTING}" for rule in wanted)


def _rules(ports: Iterable[int]) -> Iterator[str]:
    local_tcp = "iif lo ipproto 6"
    yield f"{_GO_ON} nop"
    yield f"{_EXEMPT} {local_tcp} sport {nft.span(probe_ports())} goto {_GO_ON}"
    yield f"{_EXEMPT} fwmark {_PASS}/{_PASS} goto {_GO_ON}"
    yield f"{_LOOK_UP} {local_tcp} sport {nft.span(kernel_ports())} table {TABLE}"
    yield from (f"{_LOOK_UP} {local_tcp} dport {port} table {TABLE}" for port in sorted(ports))


def _route(shown: Mapping[str, Any]) -> _Route:
    return _Route(shown["dst"], shown["dev"], shown.get("prefsrc", ""))


def _link(root: Path, name: str) -> Path:
    return root / "sys/class/net" / name


def _ip(family: str, commands: Iterable[str]) -> str:
    argv = ["ip", "-6" if family == "ip6" else "-4", "-json", "-details", "-batch", "-"]
    with open(os.memfd_create("ip"), "w+") as batch:
        print(*commands, sep="\n", file=batch, flush=True)
        batch.seek(0)
        result = child.run(argv, _TIMEOUT, "ip", stdin=batch.fileno())
    if result.status:
        lines = (line for line in result.output.splitlines() if not line.startswith("["))
        raise GuestinitError(f"ip failed: {next(lines, result.status)}")
    return result.output
