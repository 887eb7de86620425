"""One question to one DNS server. dnspython is slow to import, so it is loaded only here.

Only its messages are used. Its transports and its resolver load TLS, and any HTTP client that is
installed, which would double the daemon's memory. Before 2.6 they also fail on a stray reply.
"""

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
_LARGEST = 65535  # bytes of a message
_RECVERR: dict[int, tuple[int, int]] = {socket.AF_INET: (0, 11), socket.AF_INET6: (41, 25)}

Server = tuple[str, int]


class Reply(NamedTuple):
    records: tuple[str, ...]
    ttl: float
    code: str = "NOERROR"
    name: str = ""  # at the end of its CNAMEs
    is_authoritative: bool = False

    @property
    def is_answer(self) -> bool:
        return self.code in ("NOERROR", "NXDOMAIN")


def ask(server: Server, name: str, kind: str, timeout: float) -> Optional[Reply]:
    """None if it does not answer."""
    import dns.exception
    import dns.flags
    import dns.message
    import dns.rcode

    try:
        query = dns.message.make_query(name, kind)
        response = _exchange(query, server, socket.SOCK_DGRAM, timeout)
        if response.flags & dns.flags.TC:
            response = _exchange(query, server, socket.SOCK_STREAM, timeout)
        code = dns.rcode.to_text(response.rcode())
        if code not in ("NOERROR", "NXDOMAIN"):
            return Reply((), NEGATIVE_TTL, "REFUSED" if code == "REFUSED" else "SERVFAIL")
        assert isinstance(response, dns.message.QueryMessage)
        chain = response.resolve_chaining()
    except OSError:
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


def _exchange(query: "Message", server: Server, transport: int, timeout: float) -> "Message":
    """Passes over whatever does not answer the query."""
    import dns.exception
    import dns.inet
    import dns.message

    family, deadline = dns.inet.af_for_address(server[0]), time.monotonic() + timeout
    wire, stream = query.to_wire(), b""
    is_tcp = transport == socket.SOCK_STREAM  # on which a message comes after its length
    with socket.socket(family, transport) as sock:
        if sys.platform == "linux":  # as libc does, so as not to wait for an unreachable host
            with contextlib.suppress(OSError):
                sock.setsockopt(*_RECVERR[family], 1)
        sock.settimeout(timeout)
        sock.connect(dns.inet.low_level_address_tuple(server, family))
        sock.sendall(len(wire).to_bytes(2, "big") + wire if is_tcp else wire)
        while (left := deadline - time.monotonic()) > 0:
            sock.settimeout(left)
            packet = sock.recv(_LARGEST)
            if is_tcp:
                if not packet or len(stream) > _LARGEST:
                    break
                stream += packet
                packet = stream[2:]
            try:
                response = dns.message.from_wire(packet, raise_on_truncation=not is_tcp)
            except dns.message.Truncated as error:
                response = error.message()  # type: ignore[no-untyped-call]
            except dns.exception.DNSException:  # it is malformed, or not whole yet
                continue
            if query.is_response(response):
                return response
    raise socket.timeout
