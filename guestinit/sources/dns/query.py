"""One question to one DNS server. dnspython is slow to import, so it is loaded only here."""

import contextlib
import socket
import sys
from collections.abc import Iterable
from ipaddress import ip_address
from typing import NamedTuple, Optional

NEGATIVE_TTL = 30  # CNS's, for a server that gives none
LONGEST_TTL = 3600
_RECVERR: dict[int, tuple[int, int]] = {socket.AF_INET: (0, 11), socket.AF_INET6: (41, 25)}

Server = tuple[str, int]


class Reply(NamedTuple):
    records: tuple[str, ...]
    ttl: float
    code: str = "NOERROR"
    name: str = ""  # at the end of its CNAMEs
    is_authoritative: bool = False


def ask(server: Server, name: str, kind: str, timeout: float) -> Optional[Reply]:
    """None if it does not answer."""
    import dns.exception
    import dns.flags
    import dns.message
    import dns.query
    import dns.rcode

    dns.query.socket_factory = _socket
    try:
        query = dns.message.make_query(name, kind)
        response, _ = dns.query.udp_with_fallback(
            query, server[0], timeout, server[1], ignore_unexpected=True
        )
        code = dns.rcode.to_text(response.rcode())
        if code not in ("NOERROR", "NXDOMAIN"):
            return Reply((), NEGATIVE_TTL, "REFUSED" if code == "REFUSED" else "SERVFAIL")
        assert isinstance(response, dns.message.QueryMessage)
        chain = response.resolve_chaining()
    except (OSError, EOFError, dns.exception.Timeout):
        return None
    except dns.exception.DNSException:
        return Reply((), NEGATIVE_TTL, "SERVFAIL")
    return Reply(
        tuple(map(str, chain.answer or ())),
        min(chain.minimum_ttl, LONGEST_TTL) if chain.answer or response.authority else NEGATIVE_TTL,
        code,
        str(chain.canonical_name).lower(),
        bool(response.flags & dns.flags.AA),
    )


def in_order(addresses: Iterable[str]) -> tuple[str, ...]:
    """IPv4 first, and the same however a server rotates its records."""
    usable = {a for a in map(ip_address, addresses) if not (a.is_unspecified or a.is_multicast)}
    return tuple(str(each) for each in sorted(usable, key=lambda each: (each.version, int(each))))


def _socket(family: int, kind: int, protocol: int = 0) -> socket.socket:
    """One that hears of a closed port, as libc's does, and so need not wait out the timeout."""
    made = socket.socket(family, kind, protocol)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            made.setsockopt(*_RECVERR[family], 1)
    return made
