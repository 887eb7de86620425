"""The hosts file, and the order in which a name's addresses are kept."""

import ipaddress
from collections.abc import Iterable
from functools import lru_cache

from guestinit.model import is_address


def in_order(addresses: Iterable[str]) -> tuple[str, ...]:
    """IPv4 first, and the same however a server rotates its records."""
    return _in_order(frozenset(addresses))


@lru_cache(maxsize=256)
def _in_order(addresses: frozenset[str]) -> tuple[str, ...]:
    parsed = set(map(ipaddress.ip_address, addresses))
    usable = (each for each in parsed if not (each.is_unspecified or each.is_multicast))
    return tuple(str(each) for each in sorted(usable, key=lambda each: (each.version, int(each))))


def from_hosts(text: str, name: str) -> tuple[str, ...]:
    """`text` is the file's, in lower case."""
    name = name.rstrip(".")
    found = []
    # Searched before it is split, since the file may be long and so may the list of names.
    for line in (line for line in text.splitlines() if name in line):
        words = [word.rstrip(".") for word in line.partition("#")[0].split()]
        if name in words[1:] and "%" not in words[0] and is_address(words[0]):
            found.append(words[0])
    return in_order(found)
