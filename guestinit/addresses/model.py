"""Frozen data about addresses: as listed, as the kernel shows them, and as planned."""

import ipaddress
from typing import NamedTuple, Optional, Union

from guestinit.model import AddressStatus

IP = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]
Address = Union[ipaddress.IPv4Interface, ipaddress.IPv6Interface]  # an IP with its prefix length

FLOATING, EPHEMERAL = KINDS = ("floating", "ephemeral")
SLOTS = 256
MAIN_TABLE = 254


class Floating(NamedTuple):
    """One valid entry of a list."""

    address: Address
    kind: str = FLOATING
    mac: Optional[str] = None
    interface: Optional[str] = None
    gateway: Optional[IP] = None


class Link(NamedTuple):
    name: str
    ifindex: int = 0
    mac: Optional[str] = None
    up: bool = True
    enslaved: bool = False  # a port of a bridge or bond
    loopback: bool = False


class Assigned(NamedTuple):
    """An address on a link, as the kernel shows it or as it should be."""

    address: Address
    link: Link
    ours: bool = False  # the rest is only for ours
    slot: int = 0  # names its routes and rule
    kind: str = FLOATING
    finished: bool = True  # every step of attaching it was done
    gateway: Optional[IP] = None  # only as it should be: the kernel keeps this in a route

    @property
    def ip(self) -> IP:
        return self.address.ip


class Route(NamedTuple):
    destination: Union[ipaddress.IPv4Network, ipaddress.IPv6Network]
    link: Optional[Link]  # None if it leads nowhere, as a black hole does
    gateway: Optional[IP] = None
    source: Optional[IP] = None
    table: int = MAIN_TABLE
    metric: int = 0
    ours: bool = False


class Rule(NamedTuple):
    """One of our policy rules."""

    source: IP
    table: int
    destination: Optional[IP] = None


class Network(NamedTuple):
    links: tuple[Link, ...] = ()
    addresses: tuple[Assigned, ...] = ()  # in the kernel's order
    routes: tuple[Route, ...] = ()  # the main table, and ours
    rules: tuple[Rule, ...] = ()

    def ours(self, ip: IP) -> Optional[Assigned]:
        return next((a for a in self.addresses if a.ours and a.ip == ip), None)


class Failure(NamedTuple):
    reason: str
    touched: bool = True  # False if it came before any change to the kernel


def status(
    address: object, interface: Optional[str], kind: str, state: str, reason: Optional[str]
) -> AddressStatus:
    return AddressStatus(
        address=str(address), interface=interface, kind=kind, state=state, reason=reason
    )
