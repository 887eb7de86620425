"""Which link an address belongs on."""

from collections.abc import Collection, Sequence
from typing import Optional

from guestinit.addresses.model import MAIN_TABLE, Floating, Link, Network
from guestinit.addresses.nics import Nic
from guestinit.errors import GuestinitError


def choose(entry: Floating, network: Network, nics: Sequence[Nic]) -> Link:
    """Raises GuestinitError if no link fits."""
    ip = entry.address.ip
    links = _named(entry, [link for link in network.links if not link.loopback], nics)
    links = [link for link in links if not link.enslaved] or links
    others = [a for a in network.addresses if not a.mark]
    held = network.ours(ip)
    defaults = sorted(
        (r for r in network.routes if r.table == MAIN_TABLE and r.destination.prefixlen == 0),
        key=lambda route: (route.destination.version != ip.version, route.metric),
    )

    def of_nics(chosen: Sequence[Nic]) -> set[str]:
        return {link.name for link in links if any(nic.is_link(link) for nic in chosen)}

    # Each narrows the choice, unless it would leave none. Staying put outranks the primary link,
    # so that an address does not wander while its neighbours are being configured again.
    preferences: list[Collection[Optional[str]]] = [
        {a.link for a in others if ip in a.address.network},
        of_nics([nic for nic in nics if any(ip in own.network for own in nic.addresses)]),
        {a.link for a in others if a.address.ip in entry.address.network},
        {held.link} if held else set(),
        of_nics([nic for nic in nics if nic.primary]),
    ]
    for names in (*preferences, *({route.link} for route in defaults)):
        links = [link for link in links if link.name in names] or links
    if len(links) == 1 or entry.mac:
        return links[0]
    links = [
        link
        for link in links
        if any(a.link == link.name and not a.address.is_link_local for a in others)
    ]
    if len(links) != 1:
        raise GuestinitError("cannot tell which interface it belongs on; give its mac or interface")
    return links[0]


def _named(entry: Floating, links: list[Link], nics: Sequence[Nic]) -> list[Link]:
    """The links that fit the entry's `mac` and `interface`."""
    if entry.interface:
        name = entry.interface.lower()
        links = (
            [link for link in links if link.name == entry.interface]
            or [link for link in links if link.name.lower() == name]
            or [link for link in links if any(n.name == name and n.is_link(link) for n in nics)]
        )
        if not links:
            raise GuestinitError(f"there is no network interface named {entry.interface}")
    if entry.mac:
        owners = [nic for nic in nics if nic.mac == entry.mac]
        links = [
            link
            for link in links
            if link.mac == entry.mac or any(nic.is_link(link) for nic in owners)
        ]
        if not links:
            which = f"{entry.interface} does not have" if entry.interface else "no interface has"
            raise GuestinitError(f"{which} the MAC address {entry.mac}")
    return links
