"""One query to one DNS server. dnspython is slow to import, so this is loaded when it is needed.

Its own resolver builds and parses every message afresh, which is most of what a lookup costs. Our
queries repeat, and so do the replies of a server that does not count TTLs down.
"""

import os
import socket
import time
from functools import lru_cache
from typing import NamedTuple, Optional

import dns.exception
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype

NEGATIVE_TTL = 30  # CNS's, for a server that gives none
_ANY_ID = bytes(2)


class Reply(NamedTuple):
    code: str  # such as NOERROR, NXDOMAIN or REFUSED
    addresses: tuple[str, ...] = ()
    ttl: float = NEGATIVE_TTL


UNUSABLE, _TRUNCATED = Reply("unusable"), Reply("truncated")


def ask(server: tuple[str, int], name: str, kind: str, timeout: float) -> Optional[Reply]:
    """None if it does not answer."""
    deadline = time.monotonic() + timeout
    try:
        reply = _over_udp(server, name, kind, deadline)
        if reply is _TRUNCATED:
            query, left = dns.message.make_query(name, kind), deadline - time.monotonic()
            return _interpret(dns.query.tcp(query, server[0], left, server[1]))
    except (socket.timeout, dns.exception.Timeout, ConnectionRefusedError):
        return None
    except (OSError, EOFError, dns.exception.DNSException):
        return UNUSABLE
    return reply


def _over_udp(server: tuple[str, int], name: str, kind: str, deadline: float) -> Optional[Reply]:
    query_id = os.urandom(2)
    family = socket.AF_INET6 if ":" in server[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(server)  # so that nobody else is heard
        sock.send(query_id + _encode(name, kind))
        while (left := deadline - time.monotonic()) > 0:
            sock.settimeout(left)
            packet = sock.recv(4096)
            if packet[:2] == query_id and (reply := _decode(name, kind, packet[2:])):
                return reply
    return None


def _query(name: str, kind: str) -> dns.message.Message:
    query = dns.message.make_query(name, kind)
    query.id = 0
    return query


@lru_cache(maxsize=256)
def _encode(name: str, kind: str) -> bytes:
    return _query(name, kind).to_wire()[2:]


@lru_cache(maxsize=256)
def _decode(name: str, kind: str, body: bytes) -> Optional[Reply]:
    """None for a reply to another question."""
    try:
        response = dns.message.from_wire(_ANY_ID + body, raise_on_truncation=True)
    except dns.message.Truncated:
        return _TRUNCATED
    return _interpret(response) if _query(name, kind).is_response(response) else None


def _interpret(response: dns.message.Message) -> Reply:
    code = dns.rcode.to_text(response.rcode())
    if code == "NOERROR" and isinstance(response, dns.message.QueryMessage):
        chain = response.resolve_chaining()
        if chain.answer:
            return Reply(code, tuple(record.address for record in chain.answer), chain.minimum_ttl)
    soas = [rrset for rrset in response.authority if rrset.rdtype == dns.rdatatype.SOA]
    return Reply(code, ttl=min(soas[0].ttl, soas[0][0].minimum)) if soas else Reply(code)
