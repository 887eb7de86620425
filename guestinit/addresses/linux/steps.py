"""The steps that change the kernel, as plain data, in an order that survives a kill anywhere.

An address arrives marked unfinished, and the mark is lifted last. It leaves first, so that
whatever of ours is then left over can be seen to belong to no address.
"""

import ipaddress
from collections.abc import Sequence
from typing import Literal, NamedTuple, Union

from guestinit.addresses.linux import marks
from guestinit.addresses.model import Address, Assigned, Link, Mark, Network, Placed, Route, Rule
from guestinit.addresses.ways import Way


class Step(NamedTuple):
    how: Literal["add", "replace", "del", "announce"]
    thing: Union[Assigned, Route, Rule]
    link: Link = Link("")

    def __str__(self) -> str:
        verb = {"replace": "update", "del": "remove"}.get(self.how, self.how)
        noun = {Route: "route", Rule: "rule"}.get(type(self.thing), "address")
        gateway = getattr(self.thing, "gateway", None)
        return f"{verb} the {noun}" + (f" through {gateway}" if gateway else "")


def attach(network: Network, placed: Placed) -> list[Step]:
    """What is missing; nothing if the address is whole."""
    address, link = placed.address, network.link(placed.link)
    held, finished = network.ours(address.ip), Mark(placed.slot, placed.kind)
    whole = Assigned(address, link.name, finished)
    steps = []
    if held is None:
        steps.append(Step("add", whole._replace(mark=finished._replace(finished=False)), link))
    elif _leads_others(network, held):
        steps += [Step("del", held, link), Step("add", held, link)]
    routes, rules = _belongings(network, address, placed.slot)
    needed_routes, needed_rules = marks.routes(placed), marks.rules(placed)
    surplus = (
        [r for r in routes if r not in needed_routes],
        [r for r in rules if r not in needed_rules],
    )
    steps += remove(network, *surplus)
    steps += [Step("add", route, link) for route in needed_routes if route not in routes]
    steps += [Step("add", rule) for rule in needed_rules if rule not in rules]
    if steps or (held and held.mark != finished):
        steps.append(Step("announce", whole, link))
    if held is None or held.mark != finished:
        steps.append(Step("replace", whole, link))
    return steps


def detach(network: Network, held: Assigned, leave_rule: bool) -> list[Step]:
    """A rule left behind records that the address's NFS connections are still to be ended."""
    assert held.mark
    routes, rules = _belongings(network, held.address, held.mark.slot)
    record = Rule(held.address.ip, marks.number(held.mark.slot))
    return [
        *([Step("add", record)] if leave_rule and record not in rules else []),
        Step("del", held, network.link(held.link)),
        *remove(network, routes, [] if leave_rule else rules),
    ]


def orphans(network: Network) -> tuple[list[Route], list[Rule]]:
    owners = {(a.address.ip, marks.number(a.mark.slot)) for a in network.addresses if a.mark}
    numbers = {number for _, number in owners}
    return (
        [route for route in network.routes if route.ours and route.metric not in numbers],
        [rule for rule in network.rules if (rule.source, rule.table) not in owners],
    )


def remove(network: Network, routes: Sequence[Route], rules: Sequence[Rule]) -> list[Step]:
    steps = [Step("del", rule) for rule in rules]
    return steps + [Step("del", route, network.link(route.link or "")) for route in routes]


def divert(network: Network, way: Way) -> list[Step]:
    """Sends what goes from one address to one server by the way that it will take later."""
    table = marks.number(marks.PROBE_SLOT)
    host = ipaddress.ip_network(way.server)
    route = Route(host, way.link, way.gateway, None, table, table, ours=True)
    return [
        Step("add", route, network.link(way.link)),
        Step("add", Rule(way.source, table, way.server)),
    ]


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
