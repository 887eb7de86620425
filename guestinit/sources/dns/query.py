"""One question to one DNS server. dnspython is slow to import, so it is loaded only here."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterable
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple, Optional

if TYPE_CHECKING:
    from dns.message import Message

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

    try:
        query = dns.message.make_query(name, kind)
        response = _over_udp(query, server, timeout)
        if response.flags & dns.flags.TC:
            response = dns.query.tcp(query, server[0], timeout, server[1])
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


def _over_udp(query: "Message", server: Server, timeout: float) -> "Message":
    """Passes over whatever does not answer the query, which dnspython can do only from 2.6."""
    import dns.exception
    import dns.inet
    import dns.message
    import dns.query

    family, deadline = dns.inet.af_for_address(server[0]), time.time() + timeout
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        if sys.platform == "linux":  # as libc does, so as not to wait for an unreachable host
            with contextlib.suppress(OSError):
                sock.setsockopt(*_RECVERR[family], 1)
        sock.connect(dns.inet.low_level_address_tuple(server, family))
        dns.query.send_udp(sock, query, None, deadline)
        while time.time() < deadline:
            try:
                response: Message = dns.query.receive_udp(
                    sock, expiration=deadline, raise_on_truncation=True
                )[0]
            except dns.message.Truncated as error:
                response = error.message()  # type: ignore[no-untyped-call]
            except dns.exception.DNSException:  # it is malformed, or the time is up
                continue
            if query.is_response(response):
                return response
    raise socket.timeout
