"""Frozen data about addresses: as listed, as the kernel shows them, and as planned."""

from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
)
from typing import NamedTuple, Optional, Union

IP = Union[IPv4Address, IPv6Address]
Address = Union[IPv4Interface, IPv6Interface]  # an IP with its prefix length
Subnet = Union[IPv4Network, IPv6Network]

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


class Mark(NamedTuple):
    """What the kernel keeps with an address of ours."""

    slot: int  # names its routes and rule
    kind: str = FLOATING
    finished: bool = True  # every step of attaching it was done


class Assigned(NamedTuple):
    address: Address
    link: str
    mark: Optional[Mark] = None  # None if it is somebody else's


class Route(NamedTuple):
    destination: Subnet
    link: Optional[str]  # None if it leads nowhere, as a black hole does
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

    def link(self, name: str) -> Link:
        return next((link for link in self.links if link.name == name), Link(name, up=False))

    def ours(self, ip: IP) -> Optional[Assigned]:
        return next((a for a in self.addresses if a.mark and a.address.ip == ip), None)


class Placed(NamedTuple):
    """A listed address, with the link and the slot that it gets."""

    address: Address
    link: str
    slot: int
    kind: str = FLOATING
    gateway: Optional[IP] = None


class Status(NamedTuple):
    address: str
    interface: Optional[str]
    kind: str
    state: str
    reason: Optional[str] = None


class Failure(NamedTuple):
    reason: str
    touched: bool = True  # False if it came before any change to the kernel
