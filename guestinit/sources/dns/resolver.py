"""One lookup of one name, with the result that the system would get.

We read the hosts file and ask DNS ourselves, for the sake of TTLs and short timeouts, and leave
anything else to libc. dnspython is slow to import, so it is loaded only when it is needed.
"""

import contextlib
import io
import re
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.model import is_address
from guestinit.runtime import names
from guestinit.runtime.store import read_text

TIMEOUT = 2.0
SECOND_FAMILY_TIMEOUT = 0.5  # some servers ignore AAAA queries, and a move is waiting
NSSWITCH = Path("/etc/nsswitch.conf")
HOSTS_TTL, SYSTEM_TTL = 10, 30
NEGATIVE_TTL = 30  # CNS's, for a server that gives none
LONGEST_NEGATIVE_TTL = 60
LONGEST_TTL = 3600
_RECVERR: dict[int, tuple[int, int]] = {socket.AF_INET: (0, 11), socket.AF_INET6: (41, 25)}

Server = tuple[str, int]


class Resolved(NamedTuple):
    addresses: tuple[str, ...]  # none: there is no such name, or it has no address
    ttl: float
    source: str = "dns"
    code: str = "NOERROR"


class Resolver:
    def __init__(self, settings: DnsSettings) -> None:
        self._settings = settings
        self._favourite: Optional[Server] = None  # so that a dead first server delays only once

    def prepare(self) -> Callable[[str, Sequence[str]], Resolved]:
        """Reads the files afresh, since DHCP and people rewrite them. Any thread may call the
        result, with a name and its earlier source and addresses."""
        hosts, resolv_conf = map(read_text, (self._settings.hosts_file, self._settings.resolv_conf))
        # Settings of our own would mean nothing to libc.
        is_systems = self._settings._replace(cns_zone=None) == DnsSettings()
        nsswitch = read_text(NSSWITCH) if is_systems else None
        return partial(self._resolve, hosts.lower(), resolv_conf, nsswitch)

    def _resolve(
        self,
        hosts: str,
        resolv_conf: str,
        nsswitch: Optional[str],
        name: str,
        earlier: Sequence[str],
    ) -> Resolved:
        found, failure = Resolved((), HOSTS_TTL), None
        for service in _services(nsswitch or "", name):
            if service == "files":
                if listed := _from_hosts(hosts, name.rstrip(".")):
                    return Resolved(listed, HOSTS_TTL, "hosts")
            elif service != "dns":
                return _from_libc(name)
            else:
                try:
                    if (found := self._from_dns(resolv_conf, name, earlier[1:])).addresses:
                        return found
                except GuestinitError as error:
                    # Where we were answered before this is an outage, and that answer is kept.
                    if "dns" in earlier[:1]:
                        raise
                    failure = error
        if failure is None:
            return found
        with contextlib.suppress(GuestinitError):  # libc may make more of resolv.conf than we do
            if nsswitch is not None and (found := _from_libc(name)).addresses:
                return found
        raise failure

    def _from_dns(self, resolv_conf: str, name: str, earlier: Sequence[str]) -> Resolved:
        servers, spellings = _from_resolv_conf(resolv_conf, name)
        if not (servers := list(self._settings.nameservers) or servers):
            raise GuestinitError(f"{self._settings.resolv_conf} names no usable DNS server")
        denials = []
        for spelling in spellings:
            if (found := self._both_families(servers, spelling, earlier)).addresses:
                return found
            denials.append(found)
        # A server that denies the name, and declines a search domain, is not in an outage.
        if (codes := {each.code for each in denials}) == {"REFUSED"} or "SERVFAIL" in codes:
            how = "failed" if "SERVFAIL" in codes else "refused to answer"
            raise GuestinitError(f"DNS server {servers[-1][0]} {how}")
        return Resolved((), min(LONGEST_NEGATIVE_TTL, *(each.ttl for each in denials)))

    def _both_families(self, servers: list[Server], name: str, earlier: Sequence[str]) -> Resolved:
        four = self._query(servers, name, "A", TIMEOUT)
        if four.code in ("NXDOMAIN", "SERVFAIL"):
            return four
        if not four.addresses:
            six = self._query(servers, name, "AAAA", TIMEOUT)
            return six if six.addresses or four.code == "NOERROR" else four
        six = Resolved(tuple(each for each in earlier if ":" in each), four.ttl)
        with contextlib.suppress(GuestinitError):
            found = self._query(servers, name, "AAAA", SECOND_FAMILY_TIMEOUT)
            six = six if found.code in ("REFUSED", "SERVFAIL") else found
        ttl = min(each.ttl for each in (four, six) if each.addresses)
        return Resolved(_in_order(four.addresses + six.addresses), ttl)

    def _query(self, servers: list[Server], name: str, kind: str, timeout: float) -> Resolved:
        failure = None
        for server in sorted(servers, key=lambda server: server != self._favourite):
            reply = ask(server, name, kind, timeout)
            if reply and reply.code in ("NOERROR", "NXDOMAIN"):
                self._favourite = server
                return reply
            failure = reply or failure
        if failure is None:
            raise GuestinitError(f"DNS server {servers[0][0]} does not answer")
        return failure


def ask(server: Server, name: str, kind: str, timeout: float) -> Optional[Resolved]:
    """None if it does not answer."""
    import dns.query
    import dns.resolver

    dns.query.socket_factory = _socket
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers, resolver.port, resolver.timeout = [server[0]], server[1], timeout
    try:
        answer = resolver.resolve(name, kind, raise_on_no_answer=False, lifetime=timeout)
        response, code = answer.response, "NOERROR"
        if answer.rrset:
            ttl = min(answer.chaining_result.minimum_ttl, LONGEST_TTL)
            return Resolved(_in_order(record.address for record in answer.rrset), ttl)
    except dns.resolver.NXDOMAIN as denial:
        (response,), code = denial.kwargs["responses"].values(), "NXDOMAIN"
    except dns.resolver.NoNameservers as failure:
        why = failure.kwargs["errors"][-1][3]
        code = "REFUSED" if why == "REFUSED" else "SERVFAIL"
        return None if isinstance(why, OSError) else Resolved((), NEGATIVE_TTL, code=code)
    except dns.resolver.LifetimeTimeout:
        return None
    ttl = response.resolve_chaining().minimum_ttl if response.authority else NEGATIVE_TTL
    return Resolved((), ttl, code=code)


def _socket(family: int, kind: int, protocol: int = 0) -> socket.socket:
    """One that hears of a closed port, as libc's does, and so need not wait out the timeout."""
    made = socket.socket(family, kind, protocol)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            made.setsockopt(*_RECVERR[family], 1)
    return made


def _services(nsswitch: str, name: str) -> list[str]:
    """Those of the `hosts` line, with its actions, which only libc can follow."""
    line = re.search(r"(?m)^\s*hosts\s*:([^#\n]*)", nsswitch)
    listed = line[1] if line else ""
    if not name.rstrip(".").endswith(".local"):
        listed = re.sub(r"mdns[46]?_minimal(\s*\[NOTFOUND=return\])?", "", listed)
    return listed.split() or ["files", "dns"]


def _from_libc(name: str) -> Resolved:
    return Resolved(_in_order(names.resolve(name)), SYSTEM_TTL, "resolver")


def _from_resolv_conf(text: str, name: str) -> tuple[list[Server], list[str]]:
    """The servers, and the spellings to try. A name that ends in a dot takes no search domain."""
    import dns.exception
    import dns.resolver

    system = dns.resolver.Resolver(configure=False)
    # libc skips a line that it cannot use, where dnspython would give the whole file up.
    usable = []
    for line in text.splitlines():
        keyword, value, *_ = [*line.split(), "", ""]
        if keyword != "nameserver" or is_address(value):
            usable.append(line)
    with contextlib.suppress(ValueError, dns.exception.DNSException):
        system.read_resolv_conf(io.StringIO("\n".join(usable)))
    domains = [] if name.endswith(".") else system.search or [system.domain]
    searched = [f"{name}.{d}" for d in domains if len(d) > 1 and len(f"{name}{d}") < 254]
    is_whole = name.count(".") >= (1 if system.ndots is None else system.ndots)
    servers = [(str(address), 53) for address in system.nameservers]
    return servers, [name, *searched] if is_whole else [*searched, name]


def _from_hosts(text: str, name: str) -> tuple[str, ...]:
    found = []
    # Searched before it is split, since the file may be long and so may the list of names.
    for line in (line for line in text.splitlines() if name in line):
        words = [word.rstrip(".") for word in line.partition("#")[0].split()]
        if name in words[1:] and "%" not in words[0] and is_address(words[0]):
            found.append(words[0])
    return _in_order(found)


def _in_order(addresses: Iterable[str]) -> tuple[str, ...]:
    """IPv4 first, and the same however a server rotates its records."""
    usable = {a for a in map(ip_address, addresses) if not (a.is_unspecified or a.is_multicast)}
    return tuple(str(each) for each in sorted(usable, key=lambda each: (each.version, int(each))))
