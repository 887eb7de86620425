"""The hosts file, and the order in which a name's addresses are kept."""

import ipaddress
from collections.abc import Iterable
from pathlib import Path

from guestinit.model import is_address


def in_order(addresses: Iterable[str]) -> tuple[str, ...]:
    """IPv4 first, and the same however a server rotates its records."""
    parsed = set(map(ipaddress.ip_address, addresses))
    usable = (each for each in parsed if not (each.is_unspecified or each.is_multicast))
    return tuple(str(each) for each in sorted(usable, key=lambda each: (each.version, int(each))))


def from_hosts(path: Path, name: str) -> tuple[str, ...]:
    name = name.rstrip(".")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace").lower()
    except OSError:
        return ()
    # Searched before it is split, since the file may be long and so may the list of names.
    lines = [line for line in text.splitlines() if name in line]
    found = []
    for line in lines:
        words = [word.rstrip(".") for word in line.partition("#")[0].split()]
        if name in words[1:] and "%" not in words[0] and is_address(words[0]):
            found.append(words[0])
    return in_order(found)
