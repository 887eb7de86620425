"""The lists of addresses, from metadata and from local configuration, merged and checked."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

from guestinit.addresses.model import EPHEMERAL, FLOATING, IP, KINDS, Address, Floating, status
from guestinit.config import Entry
from guestinit.inputs import values
from guestinit.inputs.text import InputError, about, fold, load_objects, quote, trim
from guestinit.model import ADDRESSES_KEY, AddressStatus, Problem
from guestinit.runtime.terminal import printable

MOST_ADDRESSES = 32
_SHORTEST_PREFIX = 8  # a shorter one is a slip, and would capture much of the guest's traffic


class Listing(NamedTuple):
    wanted: Mapping[IP, Floating] = {}
    invalid: Mapping[IP, AddressStatus] = {}  # these are left as they are
    problems: tuple[Problem, ...] = ()
    # False while a list is unknown or has an entry with no usable address: then an address's
    # absence proves nothing, and none is detached for it.
    complete: bool = True

    def all_as(self, state: str, reason: str) -> list[AddressStatus]:
        """The valid entries, where the kernel has not been seen."""
        return [status(e.address, e.interface, e.kind, state, reason) for e in self.wanted.values()]


def read(listed: Optional[str], local: Sequence[Entry]) -> Listing:
    """Raises InputError if a list is malformed as a whole, or breaks a limit."""
    weak = _read_list(ADDRESSES_KEY, load_objects(ADDRESSES_KEY, listed or "[]"))
    strong = _read_list("the local addresses", local)
    wanted = {ip: entry for ip, entry in weak.wanted.items() if ip not in strong.invalid}
    invalid = {ip: shown for ip, shown in weak.invalid.items() if ip not in strong.wanted}
    merged = Listing(
        {**wanted, **strong.wanted},
        {**invalid, **strong.invalid},
        weak.problems + strong.problems,
        listed is not None and weak.complete and strong.complete,
    )
    _check_limits(f"{ADDRESSES_KEY} and the local addresses together", len(merged.wanted), merged)
    return merged


def parse(written: Mapping[str, object]) -> Floating:
    """Raises InputError, naming the field."""
    fields = _given(written)
    if "address" not in fields:
        raise InputError('has no address; write {"address": "198.51.100.7/24"}')
    parsers: dict[str, Callable[[object], Any]] = {
        "address": address,
        "kind": lambda value: values.choice(value, KINDS),
        "mac": mac,
        "interface": _interface,
        "gateway": _ip,
    }
    parsed = {}
    for name in filter(fields.__contains__, parsers):
        with about(f"{name} "):
            parsed[name] = parsers[name](fields[name])
    entry = Floating(**parsed)
    if entry.gateway and entry.gateway.version != entry.address.version:
        raise InputError(f"gateway {entry.gateway} is not an IPv{entry.address.version} address")
    if entry.gateway == entry.address.ip:
        raise InputError(f"gateway {entry.gateway} is the address itself")
    return entry


def address(value: object) -> Address:
    """Without a prefix length it stands alone, as /32 or /128."""
    text = values.string(value)
    host, _, length = (trim(part) for part in text.partition("/"))
    ip = _ip(host)
    try:
        parsed = ipaddress.ip_interface(f"{ip}/{length.rstrip('/') or ip.max_prefixlen}")
    except ValueError:
        parsed = None
    if parsed is None or parsed.network.prefixlen < _SHORTEST_PREFIX:
        limits = f"{_SHORTEST_PREFIX} to {ip.max_prefixlen}"
        raise InputError(f"{quote(text)} needs a prefix length from {limits}")
    if ip.is_link_local:
        raise InputError(f"{quote(text)} is link-local, so it cannot float")
    subnet = parsed.network
    ends = [subnet.network_address, subnet.broadcast_address][: 2 if ip.version == 4 else 1]
    if ip in ends and subnet.num_addresses > 2:
        raise InputError(f"{quote(text)} stands for its whole subnet, not for a host in it")
    return parsed


def mac(value: object) -> str:
    """Takes the spellings of Linux, Windows, Cisco and illumos, which drops leading zeros."""
    text = values.string(value)
    groups = re.split(r"[:-]", text.lower())
    digits = "".join(g and g.zfill(2) for g in groups) if len(groups) == 6 else text.lower()
    if not re.fullmatch(r"[0-9a-f]{12}|([0-9a-f]{4}\.){2}[0-9a-f]{4}", digits):
        raise InputError(f"{quote(text)} is not a MAC address such as 02:08:20:5a:10:01")
    return bytes.fromhex(digits.replace(".", "")).hex(":")


def _ip(value: object) -> IP:
    text = values.string(value)
    try:
        ip = ipaddress.ip_address(values.address(text))
    except InputError as error:
        raise InputError(str(error).replace("a server's", "a host's")) from None
    if ip.is_loopback or (ip.version == 4 and (ip.is_reserved or ip.packed[0] == 0)):
        raise InputError(f"{quote(text)} cannot be a host's address on a network")
    return ip


def _interface(value: object) -> str:
    name = values.string(value)
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,30}", name):
        raise InputError(f"{quote(name)} is not the name of an interface")
    return name


def _given(written: Mapping[str, object]) -> dict[str, object]:
    return {
        name: value
        for name, value in fold(written.items()).items()
        if value is not None and not (isinstance(value, str) and not trim(value))
    }


def _read_list(name: str, entries: Sequence[Entry]) -> Listing:
    wanted: dict[IP, Floating] = {}
    invalid: dict[IP, AddressStatus] = {}
    problems = []
    unnamed = 0
    for entry in entries:
        try:
            parsed = parse(entry.fields)
            if wanted.setdefault(parsed.address.ip, parsed) != parsed:
                raise InputError(f"{parsed.address.ip} is listed twice, with different fields")
        except InputError as error:
            problems.append(Problem(entry.subject, str(error)))
            text = trim(str(_given(entry.fields).get("address")))
            try:
                ip = _ip(text.partition("/")[0])
            except InputError:
                unnamed += 1
            else:
                invalid[ip] = status(printable(text[:80]), None, FLOATING, "invalid", str(error))
    listing = Listing(wanted, invalid, tuple(problems), complete=not unnamed)
    _check_limits(name, len({*wanted, *invalid}) + unnamed, listing)
    return listing._replace(wanted={ip: wanted[ip] for ip in wanted if ip not in invalid})


def _check_limits(name: str, count: int, listing: Listing) -> None:
    ephemeral = sum(entry.kind == EPHEMERAL for entry in listing.wanted.values())
    if count > MOST_ADDRESSES:
        raise InputError(f"{name}: {count} addresses are more than the limit of {MOST_ADDRESSES}")
    if ephemeral > 1:
        raise InputError(f"{name}: {ephemeral} ephemeral addresses are more than the limit of 1")
