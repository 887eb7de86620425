"""How the kernel remembers what is ours, and which routes and rule go with an address.

The mark is the address's metric. It is set by the very request that adds the address, works for
both families since Linux 4.18 (IFA_PROTO needs 5.18, and labels are IPv4 only), and is so high
that the subnet route which comes with it never wins over anybody else's.
"""

import ipaddress
from typing import Optional

from guestinit.addresses.model import (
    EPHEMERAL,
    FLOATING,
    MAIN_TABLE,
    SLOTS,
    Mark,
    Placed,
    Route,
    Rule,
)

OLDEST_KERNEL = (4, 18)
PROTOCOL = 103  # on our routes; unassigned in rt_protos
PROBE_SLOT = SLOTS  # for the routes that test another way to a server
_BASE = 1_700_000_000
_STRIDE = 10  # the last digit holds the flags, so `ip address` shows a legible number
_UNFINISHED, _EPHEMERAL = 1, 2


def number(slot: int) -> int:
    """A slot's routing table, and the metric of its routes."""
    return _BASE + slot * _STRIDE


def encode(mark: Mark) -> int:
    flags = _UNFINISHED * (not mark.finished) | _EPHEMERAL * (mark.kind == EPHEMERAL)
    return number(mark.slot) + flags


def decode(value: int) -> Optional[Mark]:
    slot, flags = divmod(value - _BASE, _STRIDE)
    if not 0 <= slot <= PROBE_SLOT or flags > _UNFINISHED | _EPHEMERAL:
        return None
    return Mark(slot, EPHEMERAL if flags & _EPHEMERAL else FLOATING, not flags & _UNFINISHED)


def routes(placed: Placed) -> list[Route]:
    """In the order in which they can be added."""
    subnet, own = placed.address.network, number(placed.slot)
    found = []
    if subnet.num_addresses > 1 and subnet.version == 6:
        # The kernel's own IPv6 subnet routes are shared, so it would alter somebody else's.
        found.append(Route(subnet, placed.link, None, placed.address.ip, MAIN_TABLE, own, True))
    if subnet.num_addresses > 1 and placed.gateway:
        found.append(Route(subnet, placed.link, None, None, own, own, True))
    if placed.gateway:
        everywhere = ipaddress.ip_network("0.0.0.0/0" if subnet.version == 4 else "::/0")
        found.append(Route(everywhere, placed.link, placed.gateway, None, own, own, True))
    return found


def rules(placed: Placed) -> list[Rule]:
    return [Rule(placed.address.ip, number(placed.slot))] if placed.gateway else []
