"""One lookup of one name, with the result that the system would get.

We read the hosts file and ask DNS ourselves, for the sake of TTLs and short timeouts, and leave
anything else to libc.
"""

import contextlib
import io
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.model import is_address
from guestinit.runtime import names
from guestinit.runtime.store import read_text
from guestinit.sources.dns.authority import Authority
from guestinit.sources.dns.query import Reply, Server, ask, in_order

TIMEOUT = 2.0
SECOND_FAMILY_TIMEOUT = 0.5  # some servers ignore AAAA queries, and a move is waiting
NSSWITCH = Path("/etc/nsswitch.conf")
HOSTS_TTL, SYSTEM_TTL = 10, 30
LONGEST_NEGATIVE_TTL = 60
_IPV4_ONLY_FOR = 300  # seconds for which a name that has not changed is taken to have no AAAA


class Resolved(NamedTuple):
    addresses: tuple[str, ...]  # none: there is no such name, or it has no address
    ttl: float
    source: str = "dns"
    code: str = "NOERROR"
    name: str = ""  # in full, if DNS may have it
    may_be_cached: bool = False
    newer: Optional[tuple[str, ...]] = None  # what its own servers gave, if they were asked


class Sample(NamedTuple):
    """One more answer, of one family, and from no cache."""

    addresses: tuple[str, ...]
    is_foreign: bool  # not from where the system gets its own


class Resolver:
    def __init__(self, settings: DnsSettings) -> None:
        self._settings = settings
        self._favourite: Optional[Server] = None  # so that a dead first server delays only once
        self._both_due: dict[str, float] = {}  # when an unchanged name's AAAA is next asked for
        self._authority = Authority()

    def forget(self) -> None:
        self._both_due = {}

    def prepare(self) -> Callable[[str, Sequence[str], bool], Resolved]:
        """Reads the files afresh, since DHCP and people rewrite them. Any thread may call the
        result, with a name, its earlier source and addresses, and whether it is in trouble."""
        hosts, resolv_conf = map(read_text, (self._settings.hosts_file, self._settings.resolv_conf))
        # Settings of our own would mean nothing to libc.
        is_systems = self._settings._replace(cns_zone=None, authoritative=True) == DnsSettings()
        nsswitch = read_text(NSSWITCH) if is_systems else None
        as_the_system = partial(self._resolve, hosts.lower(), resolv_conf, nsswitch)

        def resolve(name: str, earlier: Sequence[str], is_urgent: bool) -> Resolved:
            found = as_the_system(name, earlier)
            is_news = found.addresses and found.addresses != tuple(earlier[1:])
            is_hidden = found.name and found.may_be_cached and not is_news
            if is_urgent and self._settings.authoritative and is_hidden:
                newer = self._authority.addresses(found.name, self._resolvers(resolv_conf))
                return found._replace(newer=newer)
            return found

        return resolve

    def samples(self, found: Resolved, kind: str) -> Iterator[Optional[Sample]]:
        """Makes one query for each item, which is None if a cache may have answered it."""
        resolvers = self._resolvers(read_text(self._settings.resolv_conf)) if found.name else []
        for resolver in resolvers[:1]:
            while reply := ask(resolver, found.name, kind, SECOND_FAMILY_TIMEOUT):
                if not reply.is_authoritative:
                    break
                yield Sample(in_order(reply.records), is_foreign=found.source != "dns")
            yield None
            while self._settings.authoritative:
                if (addresses := self._authority.follow(found.name, resolver, kind)) is None:
                    return
                yield Sample(addresses, is_foreign=True)

    def _resolvers(self, resolv_conf: str) -> list[Server]:
        servers = list(self._settings.nameservers) or _from_resolv_conf(resolv_conf, ".")[0]
        return self._in_turn(servers)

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
        ttl = min(LONGEST_NEGATIVE_TTL, *(each.ttl for each in denials))
        return denials[0]._replace(ttl=ttl, code="NOERROR")

    def _both_families(self, servers: list[Server], name: str, earlier: Sequence[str]) -> Resolved:
        four = self._query(servers, name, "A", TIMEOUT)
        replies, now = [four], time.monotonic()
        is_as_before = in_order(four.records) == tuple(earlier)
        if not four.records and four.code not in ("NXDOMAIN", "SERVFAIL"):
            six = self._query(servers, name, "AAAA", TIMEOUT)
            replies = [six if six.records or four.code == "NOERROR" else four]
        elif four.records and not (is_as_before and now < self._both_due.get(name, 0)):
            six = Reply(tuple(each for each in earlier if ":" in each), four.ttl)
            with contextlib.suppress(GuestinitError):
                found = self._query(servers, name, "AAAA", SECOND_FAMILY_TIMEOUT)
                six = six if found.code in ("REFUSED", "SERVFAIL") else found
            replies += [six] if six.records else []
            self._both_due[name] = now + _IPV4_ONLY_FOR
        return Resolved(
            in_order(record for reply in replies for record in reply.records),
            min(reply.ttl for reply in replies),
            code=replies[0].code,
            name=name,
            may_be_cached=not replies[0].is_authoritative,
        )

    def _in_turn(self, servers: list[Server]) -> list[Server]:
        return sorted(servers, key=lambda server: server != self._favourite)

    def _query(self, servers: list[Server], name: str, kind: str, timeout: float) -> Reply:
        failure = None
        for server in self._in_turn(servers):
            reply = ask(server, name, kind, timeout)
            if reply and reply.code in ("NOERROR", "NXDOMAIN"):
                self._favourite = server
                return reply
            failure = reply or failure
        if failure is None:
            raise GuestinitError(f"DNS server {servers[0][0]} does not answer")
        return failure


def _services(nsswitch: str, name: str) -> list[str]:
    """Those of the `hosts` line, with its actions, which only libc can follow."""
    line = re.search(r"(?m)^\s*hosts\s*:([^#\n]*)", nsswitch)
    listed = line[1] if line else ""
    if not name.rstrip(".").endswith(".local"):
        listed = re.sub(r"mdns[46]?_minimal(\s*\[NOTFOUND=return\])?", "", listed)
    return listed.split() or ["files", "dns"]


def _from_libc(name: str) -> Resolved:
    is_dns = "." in (bare := name.rstrip(".")) and not bare.endswith(".local")
    found = in_order(names.resolve(name))
    return Resolved(found, SYSTEM_TTL, "resolver", name=name if is_dns else "", may_be_cached=True)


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
    return in_order(found)
