"""What `sdc:nics` says about each interface. It is advice, so what cannot be read is skipped."""

import contextlib
import ipaddress
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from guestinit.addresses import listing
from guestinit.addresses.model import IP, Address, Link
from guestinit.inputs.text import InputError, load_objects
from guestinit.runtime.terminal import printable


class Nic(NamedTuple):
    name: str
    mac: Optional[str]
    addresses: tuple[Address, ...] = ()  # those that the platform gave it
    allowed: tuple[Address, ...] = ()
    may_spoof: bool = False
    primary: bool = False

    def is_link(self, link: Link) -> bool:
        """A VM names its own devices; a zone's keep the platform's names."""
        return self.mac == link.mac if link.mac else self.name == link.name

    def may_send_from(self, ip: IP) -> bool:
        listed = any(ip == own.ip for own in self.addresses)
        return self.may_spoof or listed or any(ip in range_.network for range_ in self.allowed)


def read(text: Optional[str]) -> tuple[Nic, ...]:
    try:
        return tuple(_nic(entry.fields) for entry in load_objects("sdc:nics", text or "[]"))
    except InputError:
        return ()


def spoofing_warning(nics: Sequence[Nic], link: Link, ip: IP) -> Optional[str]:
    nic = next((nic for nic in nics if nic.is_link(link)), None)
    if nic is None or nic.may_send_from(ip):
        return None
    return (
        f"anti-spoofing will drop its traffic: ask the operator to add {ip} to allowed_ips "
        f"of NIC {nic.mac or nic.name}"
    )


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
