"""Which link an address belongs on, by the kernel and by what `sdc:nics` says of each."""

import contextlib
import ipaddress
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from guestinit.addresses import listing
from guestinit.addresses.model import IP, MAIN_TABLE, Address, Floating, Link, Network
from guestinit.errors import GuestinitError
from guestinit.inputs.text import InputError, load_objects
from guestinit.runtime.terminal import printable


class Nic(NamedTuple):
    name: str
    mac: Optional[str]
    addresses: tuple[Address, ...]  # those that the platform gave it
    allowed: tuple[Address, ...]
    may_spoof: bool
    primary: bool

    def is_link(self, link: Link) -> bool:
        """A VM names its own devices; a zone's keep the platform's names."""
        return self.mac == link.mac if link.mac else self.name == link.name

    def may_send_from(self, ip: IP) -> bool:
        listed = any(ip == own.ip for own in self.addresses)
        return self.may_spoof or listed or any(ip in range_.network for range_ in self.allowed)


def read_nics(text: Optional[str]) -> tuple[Nic, ...]:
    """It is advice, so what cannot be read is skipped."""
    try:
        return tuple(_nic(entry.fields) for entry in load_objects("sdc:nics", text or "[]"))
    except InputError:
        return ()


def choose(entry: Floating, network: Network, nics: Sequence[Nic]) -> Link:
    """Raises GuestinitError if no link fits."""
    ip = entry.address.ip
    links = _named(entry, [link for link in network.links if not link.loopback], nics)
    links = [link for link in links if not link.enslaved] or links
    others = [a for a in network.addresses if not a.ours]
    defaults = sorted(
        (r for r in network.routes if r.table == MAIN_TABLE and r.destination.prefixlen == 0),
        key=lambda route: (route.destination.version != ip.version, route.metric),
    )
    # Each narrows the choice, unless it would leave none. Staying put outranks the primary link,
    # so that an address does not wander while its neighbours are being configured again.
    preferences: list[Collection[Optional[Link]]] = [
        {a.link for a in others if ip in a.address.network},
        _of(links, (nic for nic in nics if any(ip in own.network for own in nic.addresses))),
        {a.link for a in others if a.ip in entry.address.network},
        {a.link for a in network.addresses if a.ours and a.ip == ip},
        _of(links, (nic for nic in nics if nic.primary)),
        *({route.link} for route in defaults),
    ]
    for preferred in preferences:
        links = [link for link in links if link in preferred] or links
    if len(links) == 1 or entry.mac:
        return links[0]
    in_use = {a.link for a in others if a.link in links and not a.ip.is_link_local}
    if len(in_use) != 1:
        raise GuestinitError("cannot tell which interface it belongs on; give its mac or interface")
    return in_use.pop()


def spoofing_warning(nics: Sequence[Nic], link: Link, ip: IP) -> Optional[str]:
    nic = next((nic for nic in nics if nic.is_link(link)), None)
    if nic is None or nic.may_send_from(ip):
        return None
    return (
        f"anti-spoofing will drop its traffic: ask the operator to add {ip} to allowed_ips "
        f"of NIC {nic.mac or nic.name}"
    )


def _named(entry: Floating, links: list[Link], nics: Sequence[Nic]) -> list[Link]:
    """The links that fit the entry's `mac` and `interface`."""
    if entry.interface:
        name = entry.interface.lower()
        links = (
            [link for link in links if link.name == entry.interface]
            or [link for link in links if link.name.lower() == name]
            or _of(links, (nic for nic in nics if nic.name == name))
        )
        if not links:
            raise GuestinitError(f"there is no network interface named {entry.interface}")
    if entry.mac:
        described = _of(links, (nic for nic in nics if nic.mac == entry.mac))
        links = [link for link in links if link.mac == entry.mac or link in described]
        if not links:
            which = f"{entry.interface} does not have" if entry.interface else "no interface has"
            raise GuestinitError(f"{which} the MAC address {entry.mac}")
    return links


def _of(links: Sequence[Link], nics: Iterable[Nic]) -> list[Link]:
    return [link for nic in nics for link in links if nic.is_link(link)]


def _nic(fields: Mapping[str, object]) -> Nic:
    mac = None
    with contextlib.suppress(InputError):
        mac = listing.mac(fields.get("mac"))
    older = f"{fields.get('ip')}/{fields.get('netmask', 32)}"
    return Nic(
        printable(str(fields.get("interface"))[:31]),
        mac,
        _addresses(fields.get("ips") or [older]),
        _addresses(fields.get("allowed_ips")),
        fields.get("allow_ip_spoofing") in (True, "true"),
        fields.get("primary") in (True, "true"),
    )


def _addresses(value: object) -> tuple[Address, ...]:
    found = []
    for item in value if isinstance(value, list) else str(value).split(","):
        with contextlib.suppress(ValueError):  # such as the words "dhcp" and "addrconf"
            found.append(ipaddress.ip_interface(str(item).strip()))
    return tuple(found)
