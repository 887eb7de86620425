"""The steps that change the kernel, as plain data, in an order that survives a kill anywhere.

An address arrives marked unfinished, and the mark is lifted last. It leaves first, so that
whatever of ours is then left over can be seen to belong to no address.
"""

import ipaddress
from collections.abc import Sequence
from typing import Any

from guestinit.addresses.linux import marks
from guestinit.addresses.model import Address, Assigned, Link, Mark, Network, Placed, Route, Rule
from guestinit.addresses.ways import Way

Step = dict[str, Any]  # "do" names a function of the worker, and the rest are its arguments


def attach(network: Network, placed: Placed) -> list[Step]:
    """What is missing; nothing if the address is whole."""
    address, link = placed.address, network.link(placed.link)
    held, finished = network.ours(address.ip), Mark(placed.slot, placed.kind)
    steps = []
    if held is None:
        steps.append(_address("add", address, link, finished._replace(finished=False)))
    elif held.mark and _leads_others(network, held):
        steps += [_address(how, address, link, held.mark) for how in ("del", "add")]
    routes, rules = _belongings(network, address, placed.slot)
    needed_routes, needed_rules = marks.routes(placed), marks.rules(placed)
    steps += [_rule("del", rule) for rule in rules if rule not in needed_rules]
    steps += [_route("del", route, network) for route in routes if route not in needed_routes]
    steps += [_route("add", route, network) for route in needed_routes if route not in routes]
    steps += [_rule("add", rule) for rule in needed_rules if rule not in rules]
    if steps or (held and held.mark != finished):
        steps.append({"do": "announce", "ip": str(address.ip), "name": link.name, "mac": link.mac})
    if held is None or held.mark != finished:
        steps.append(_address("replace", address, link, finished))
    return steps


def detach(network: Network, held: Assigned, leave_rule: bool) -> list[Step]:
    """A rule left behind records that the address's NFS connections are still to be ended."""
    assert held.mark
    routes, rules = _belongings(network, held.address, held.mark.slot)
    record = Rule(held.address.ip, marks.number(held.mark.slot))
    return [
        *([_rule("add", record)] if leave_rule and record not in rules else []),
        _address("del", held.address, network.link(held.link), held.mark),
        *(_rule("del", rule) for rule in rules if not leave_rule),
        *(_route("del", route, network) for route in routes),
    ]


def orphans(network: Network) -> tuple[list[Route], list[Rule]]:
    owners = {(a.address.ip, marks.number(a.mark.slot)) for a in network.addresses if a.mark}
    numbers = {number for _, number in owners}
    return (
        [route for route in network.routes if route.ours and route.metric not in numbers],
        [rule for rule in network.rules if (rule.source, rule.table) not in owners],
    )


def remove(network: Network, routes: Sequence[Route], rules: Sequence[Rule]) -> list[Step]:
    return [*(_rule("del", rule) for rule in rules), *(_route("del", r, network) for r in routes)]


def divert(network: Network, way: Way) -> list[Step]:
    """Sends what goes from one address to one server by the way that it will take later."""
    table = marks.number(marks.PROBE_SLOT)
    host = ipaddress.ip_network(way.server)
    route = Route(host, way.link, way.gateway, None, table, table, ours=True)
    return [_route("add", route, network), _rule("add", Rule(way.source, table, way.server))]


def _belongings(network: Network, address: Address, slot: int) -> tuple[list[Route], list[Rule]]:
    number = marks.number(slot)
    return (
        [route for route in network.routes if route.ours and route.metric == number],
        [rule for rule in network.rules if rule == Rule(address.ip, number)],
    )


def _leads_others(network: Network, held: Assigned) -> bool:
    """The first IPv4 address of a subnet is the source of the guest's own connections.

    Ours comes first if a lease was renewed by removing its address. Adding ours again sends it to
    the back, but would take with it any route that names it.
    """
    later = network.addresses[network.addresses.index(held) :]
    subnet = (held.link, held.address.network)
    return (
        held.address.version == 4
        and any(not a.mark and (a.link, a.address.network) == subnet for a in later)
        and all(marks.decode(r.metric) for r in network.routes if r.source == held.address.ip)
    )


def _address(how: str, address: Address, link: Link, mark: Mark) -> Step:
    place = {"index": link.ifindex, "name": link.name}
    return {"do": "address", "how": how, "text": str(address), "mark": marks.encode(mark), **place}


def _route(how: str, route: Route, network: Network) -> Step:
    gateway = route.gateway
    return {
        "do": "route",
        "how": how,
        "destination": str(route.destination),
        "index": network.link(route.link or "").ifindex,
        "gateway": gateway and str(gateway),
        "source": route.source and str(route.source),
        "table": route.table,
        "metric": route.metric,
    }


def _rule(how: str, rule: Rule) -> Step:
    ends = {"source": str(rule.source), "destination": rule.destination and str(rule.destination)}
    return {"do": "rule", "how": how, "table": rule.table, **ends}
