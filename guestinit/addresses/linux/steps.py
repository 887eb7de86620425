"""How the kernel remembers what is ours, and the steps that change it, as plain data.

The mark is the address's metric. It is set by the very request that adds the address, works for
both families since Linux 4.18 (IFA_PROTO needs 5.18, and labels are IPv4 only), and is so high
that the subnet route which comes with it never wins over anybody else's.

The order of the steps survives a kill anywhere. An address arrives marked unfinished, and the mark
is lifted last. It leaves first, so that what is then left of ours is seen to belong to no address.
"""

import ipaddress
from typing import Literal, NamedTuple, Union

from guestinit.addresses.model import EPHEMERAL, FLOATING, SLOTS, Assigned, Network, Route, Rule

OLDEST_KERNEL = (4, 18)
PROTOCOL = 103  # on our routes and rules; unassigned in rt_protos
_PROBE_SLOT = SLOTS  # for the routes that test another way to a server
_BASE = 1_700_000_000
_STRIDE = 10  # the last digit holds the flags, so `ip address` shows a legible number
_UNFINISHED, _EPHEMERAL = 1, 2


class Step(NamedTuple):
    how: Literal["add", "replace", "del", "announce"]
    thing: Union[Assigned, Route, Rule]

    def __str__(self) -> str:
        verb = {"replace": "update", "del": "remove"}.get(self.how, self.how)
        noun = {Route: "route", Rule: "rule"}.get(type(self.thing), "address")
        gateway = isinstance(self.thing, Route) and self.thing.gateway
        return f"{verb} the {noun}" + (f" through {gateway}" if gateway else "")


def mark(held: Assigned) -> int:
    flags = _UNFINISHED * (not held.finished) | _EPHEMERAL * (held.kind == EPHEMERAL)
    return _number(held.slot) + flags


def is_mark(value: int) -> bool:
    slot, flags = divmod(value - _BASE, _STRIDE)
    return 0 <= slot <= _PROBE_SLOT and flags <= _UNFINISHED | _EPHEMERAL


def as_marked(held: Assigned, value: int) -> Assigned:
    slot, flags = divmod(value - _BASE, _STRIDE)
    kind = EPHEMERAL if flags & _EPHEMERAL else FLOATING
    return held._replace(ours=True, slot=slot, kind=kind, finished=not flags & _UNFINISHED)


def attach(network: Network, wanted: Assigned) -> list[Step]:
    """What is missing; nothing if the address is whole."""
    held, steps = network.ours(wanted.ip), []
    if held is None:
        steps.append(Step("add", wanted._replace(finished=False)))
    elif _leads_others(network, held):
        steps += [Step("del", held), Step("add", held)]
    present, needed = _belongings(network, wanted), _needs(wanted)
    steps += [Step("del", thing) for thing in present if thing not in needed]
    steps += [Step("add", thing) for thing in needed if thing not in present]
    if held is None or mark(held) != mark(wanted):
        return [*steps, Step("announce", wanted), Step("replace", wanted)]
    return [*steps, Step("announce", wanted)] if steps else []


def detach(network: Network, held: Assigned, leave_rule: bool) -> list[Step]:
    """A rule left behind records that the address's NFS connections are still to be ended."""
    present, record = _belongings(network, held), [_rule(held)] if leave_rule else []
    steps = [Step("add", rule) for rule in record if rule not in present]
    return steps + [Step("del", thing) for thing in (held, *present) if thing not in record]


def orphans(network: Network) -> list[Union[Route, Rule]]:
    owned = {thing for a in network.addresses if a.ours for thing in _belongings(network, a)}
    ours: list[Union[Route, Rule]] = [*network.rules, *(r for r in network.routes if r.ours)]
    return [thing for thing in ours if thing not in owned]


def divert(way: Route) -> list[Step]:
    """Sends what goes from one address to one server by the way that it will take later."""
    assert way.source
    table = _number(_PROBE_SLOT)
    return [
        Step("add", way._replace(source=None, table=table, metric=table)),
        Step("add", Rule(way.source, table, way.destination.network_address)),
    ]


def _number(slot: int) -> int:
    """A slot's routing table, and the metric of its routes."""
    return _BASE + slot * _STRIDE


def _rule(held: Assigned) -> Rule:
    return Rule(held.ip, _number(held.slot))


def _needs(wanted: Assigned) -> list[Union[Route, Rule]]:
    """In the order in which they can be added."""
    subnet, link, own = wanted.address.network, wanted.link, _number(wanted.slot)
    needs: list[Union[Route, Rule]] = []
    if subnet.num_addresses > 1 and subnet.version == 6:
        # The kernel's own IPv6 subnet routes are shared, so it would alter somebody else's.
        needs.append(Route(subnet, link, source=wanted.ip, metric=own, ours=True))
    if subnet.num_addresses > 1 and wanted.gateway:
        needs.append(Route(subnet, link, None, None, own, own, True))
    if wanted.gateway:
        everywhere = ipaddress.ip_network("0.0.0.0/0" if subnet.version == 4 else "::/0")
        needs += [Route(everywhere, link, wanted.gateway, None, own, own, True), _rule(wanted)]
    return needs


def _belongings(network: Network, held: Assigned) -> list[Union[Route, Rule]]:
    routes = [r for r in network.routes if r.ours and r.metric == _number(held.slot)]
    return [*(rule for rule in network.rules if rule == _rule(held)), *routes]


def _leads_others(network: Network, held: Assigned) -> bool:
    """The first IPv4 address of a subnet is the source of the guest's own connections.

    Ours comes first if a lease was renewed by removing its address. Adding ours again sends it to
    the back, but would take with it any route that names it.
    """
    later = network.addresses[network.addresses.index(held) :]
    subnet = (held.link, held.address.network)
    return (
        held.ip.version == 4
        and any(not a.ours and (a.link, a.address.network) == subnet for a in later)
        and all(is_mark(route.metric) for route in network.routes if route.source == held.ip)
    )
