"""One lookup of one name, with the result that the system would get.

We read the hosts file and ask DNS ourselves, for the sake of TTLs and short timeouts, and leave
anything else to libc.
"""

import contextlib
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.model import is_address
from guestinit.runtime import names
from guestinit.runtime.store import read_text
from guestinit.sources.dns import resolved
from guestinit.sources.dns.authority import Authority
from guestinit.sources.dns.query import Reply, Server, ask, in_order

TIMEOUT = 2.0
SECOND_FAMILY_TIMEOUT = 0.5  # some servers ignore AAAA queries, and a move is waiting
NSSWITCH = Path("/etc/nsswitch.conf")
HOSTS_TTL, SYSTEM_TTL = 10, 30
LONGEST_NEGATIVE_TTL = 60
_IPV4_ONLY_FOR = 300  # seconds for which a name that has not changed is taken to have no AAAA
_DOMAIN = re.compile(r"([\w-]{1,63}\.)+")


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
    """After `reload`, any thread may ask it."""

    def __init__(self, settings: DnsSettings) -> None:
        self._settings = settings
        self._favourite: Optional[Server] = None  # so that a dead first server delays only once
        self._both_due: dict[str, float] = {}  # when an unchanged name's AAAA is next asked for
        self._authority = Authority()
        # Settings of our own would mean nothing to libc.
        self._is_systems = settings._replace(cns_zone=None, authoritative=True) == DnsSettings()

    def forget(self) -> None:
        self._both_due = {}

    def reload(self) -> None:
        """Reads the files afresh, since DHCP and people rewrite them."""
        self._hosts = read_text(self._settings.hosts_file).lower()
        self._nsswitch = read_text(NSSWITCH) if self._is_systems else ""
        servers, self._search, self._dots = _read_resolv_conf(self._settings.resolv_conf)
        self._servers = self._settings.nameservers or servers

    def resolve(
        self, name: str, source: str, earlier: tuple[str, ...], is_urgent: bool
    ) -> Resolved:
        """`source` is what gave the `earlier` addresses."""
        found = self._as_the_system(name, source, earlier)
        is_news = found.addresses and found.addresses != earlier
        is_hidden = found.name and found.may_be_cached and not is_news
        if not (is_urgent and is_hidden and self._settings.authoritative and self._servers):
            return found
        if newer := self._authority.addresses(found.name, self._in_turn()[0]):
            return found._replace(newer=newer)
        # A private zone, as a VPN or a cloud gives to one link, often names no servers of its own.
        if resolved.STUB in self._servers or "resolve" in _services(self._nsswitch, name):
            resolved.refresh(found.name)
            found = self._as_the_system(name, source, earlier)
        return found._replace(newer=newer)

    def samples(self, found: Resolved, kind: str) -> Iterator[Optional[Sample]]:
        """Makes one query for each item, which is None if a cache may have answered it."""
        if not (found.name and self._servers):
            return
        resolver = self._in_turn()[0]
        while reply := ask(resolver, found.name, kind, SECOND_FAMILY_TIMEOUT):
            if not reply.is_authoritative:
                break
            yield Sample(in_order(reply.records), is_foreign=found.source != "dns")
        yield None
        while self._settings.authoritative:
            if (addresses := self._authority.follow(found.name, resolver, kind)) is None:
                return
            yield Sample(addresses, is_foreign=True)

    def _as_the_system(self, name: str, source: str, earlier: tuple[str, ...]) -> Resolved:
        found, failure = Resolved((), HOSTS_TTL), None
        for service in _services(self._nsswitch, name):
            if service == "files":
                if listed := _from_hosts(self._hosts, name.rstrip(".")):
                    return Resolved(listed, HOSTS_TTL, "hosts")
            elif service != "dns":
                return _from_libc(name)
            else:
                try:
                    if (found := self._from_dns(name, earlier)).addresses:
                        return found
                except GuestinitError as error:
                    # Where we were answered before this is an outage, and that answer is kept.
                    if source == "dns":
                        raise
                    failure = error
        if failure is None:
            return found
        with contextlib.suppress(GuestinitError):  # libc may make more of resolv.conf than we do
            if self._is_systems and (found := _from_libc(name)).addresses:
                return found
        raise failure

    def _from_dns(self, name: str, earlier: tuple[str, ...]) -> Resolved:
        if not self._servers:
            raise GuestinitError(f"{self._settings.resolv_conf} names no usable DNS server")
        domains = [] if name.endswith(".") else self._search
        searched = [f"{name}.{domain}" for domain in domains if len(name + domain) < 254]
        denials = []
        for spelling in [name, *searched] if name.count(".") >= self._dots else [*searched, name]:
            if (found := self._both_families(spelling, earlier)).addresses:
                return found
            denials.append(found)
        # A server that denies the name, and declines a search domain, is not in an outage.
        if (codes := {each.code for each in denials}) == {"REFUSED"} or "SERVFAIL" in codes:
            how = "failed" if "SERVFAIL" in codes else "refused to answer"
            raise GuestinitError(f"DNS server {self._servers[-1][0]} {how}")
        return denials[0]._replace(ttl=min(LONGEST_NEGATIVE_TTL, *(each.ttl for each in denials)))

    def _both_families(self, name: str, earlier: tuple[str, ...]) -> Resolved:
        four = self._query(name, "A", TIMEOUT)
        replies, now = [four], time.monotonic()
        is_as_before = in_order(four.records) == earlier
        if not four.records and four.code not in ("NXDOMAIN", "SERVFAIL"):
            six = self._query(name, "AAAA", TIMEOUT)
            replies = [six if six.records or four.code == "NOERROR" else four]
        elif four.records and not (is_as_before and now < self._both_due.get(name, 0)):
            six = Reply(tuple(each for each in earlier if ":" in each), four.ttl)
            with contextlib.suppress(GuestinitError):
                found = self._query(name, "AAAA", SECOND_FAMILY_TIMEOUT)
                six = found if found.is_answer else six
            replies += [six] if six.records else []
            self._both_due[name] = now + _IPV4_ONLY_FOR
        return Resolved(
            in_order(record for reply in replies for record in reply.records),
            min(reply.ttl for reply in replies),
            code=replies[0].code,
            name=name,
            may_be_cached=not replies[0].is_authoritative,
        )

    def _in_turn(self) -> list[Server]:
        return sorted(self._servers, key=lambda server: server != self._favourite)

    def _query(self, name: str, kind: str, timeout: float) -> Reply:
        failure = None
        for server in self._in_turn():
            reply = ask(server, name, kind, timeout)
            if reply and reply.is_answer:
                self._favourite = server
                return reply
            failure = reply or failure
        if failure is None:
            raise GuestinitError(f"DNS server {self._servers[0][0]} does not answer")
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


def _read_resolv_conf(path: Path) -> tuple[list[Server], list[str], int]:
    """The servers, the search domains and `ndots`. Like libc, it skips what it cannot use."""
    servers, search, dots = [], socket.gethostname().split(".", 1)[1:], 1
    for keyword, words in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(\S.*)", read_text(path)):
        if keyword == "nameserver" and is_address(address := words.split()[0]):
            servers.append((address, 53))
        elif keyword in ("search", "domain"):
            search = words.split()
        elif keyword == "options" and (option := re.search(r"\bndots:(\d{1,9})", words)):
            dots = int(option[1])
    domains = (domain.removesuffix(".") + "." for domain in search)
    return servers, list(filter(_DOMAIN.fullmatch, domains)), dots


def _from_hosts(text: str, name: str) -> tuple[str, ...]:
    found = []
    # Searched before it is split, since the file may be long and so may the list of names.
    for line in (line for line in text.splitlines() if name in line):
        words = [word.rstrip(".") for word in line.partition("#")[0].split()]
        if name in words[1:] and "%" not in words[0] and is_address(words[0]):
            found.append(words[0])
    return in_order(found)
