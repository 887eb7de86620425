"""One lookup of one name, in the hosts file and then in DNS."""

import contextlib
import io
import socket
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Optional, Union

from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.sources.dns.hosts import from_hosts, in_order

TIMEOUT = 2.0
SECOND_FAMILY_TIMEOUT = 0.5  # some servers ignore AAAA queries, and a move is waiting
HOSTS_TTL = 10
LONGEST_NEGATIVE_TTL = 60
LONGEST_TTL = 3600

Server = tuple[str, int]


class DnsError(GuestinitError):
    """No server said whether the name exists."""


class NoReplyError(DnsError):
    pass


class DeclinedError(DnsError):
    pass


class Resolved(NamedTuple):
    addresses: tuple[str, ...]  # none: there is no such name, or it has no address
    ttl: float
    source: str = "dns"


Outcome = Union[Resolved, Exception]


class _System(NamedTuple):
    """What resolv.conf says."""

    servers: Sequence[Server]
    domains: Sequence[str]
    dots: int

    def spellings(self, name: str) -> list[str]:
        if name.endswith("."):
            return [name]
        searched = [f"{name}.{each}" for each in self.domains if len(name) + len(each) < 254]
        return [name, *searched] if name.count(".") >= self.dots else [*searched, name]


class Resolver:
    """Safe to call from several threads. A name that ends in a dot takes no search domain."""

    def __init__(self, settings: DnsSettings) -> None:
        self._settings = settings
        self._favourite: Optional[Server] = None  # so that a dead first server delays only once

    def resolve_several(self, earlier: Mapping[str, Sequence[str]]) -> dict[str, Outcome]:
        """Leaves out the rest once `TIMEOUT` has passed, so that others can take them up."""
        outcomes: dict[str, Outcome] = {}
        deadline = time.monotonic() + TIMEOUT
        # Read each time, since DHCP and people rewrite them.
        hosts = _read(self._settings.hosts_file).lower()
        resolv_conf = _read(self._settings.resolv_conf)
        for name, addresses in earlier.items():
            try:
                if listed := from_hosts(hosts, name):
                    outcomes[name] = Resolved(listed, HOSTS_TTL, "hosts")
                else:
                    system = _parse_resolv_conf(resolv_conf, socket.gethostname())
                    outcomes[name] = self._search(system, name, addresses)
            except Exception as error:
                outcomes[name] = error
            if time.monotonic() >= deadline:
                break
        return outcomes

    def _search(self, system: _System, name: str, earlier: Sequence[str]) -> Resolved:
        servers, spellings = self._settings.nameservers or system.servers, system.spellings(name)
        if not servers:
            raise DnsError(f"{self._settings.resolv_conf} names no usable DNS server")
        failures: list[DnsError] = []
        ttl: float = LONGEST_NEGATIVE_TTL
        for spelling in spellings:
            try:
                resolved = self._both_families(servers, spelling, earlier)
            except NoReplyError:
                raise
            except DnsError as error:
                failures.append(error)
                continue
            if resolved.addresses:
                return resolved
            ttl = min(ttl, resolved.ttl)
        for failure in failures:
            # A server that denies the name, and declines a search domain, is not in an outage.
            if len(failures) == len(spellings) or not isinstance(failure, DeclinedError):
                raise failure
        return Resolved((), ttl)

    def _both_families(
        self, servers: Sequence[Server], name: str, earlier: Sequence[str]
    ) -> Resolved:
        try:
            four = self._query(servers, name, "A", TIMEOUT)
        except DeclinedError:
            six = self._query(servers, name, "AAAA", TIMEOUT)
            if not six.addresses:
                raise
            return Resolved(in_order(six.addresses), six.ttl)
        if four.source == "nxdomain":
            return Resolved((), four.ttl)
        try:
            timeout = SECOND_FAMILY_TIMEOUT if four.addresses else TIMEOUT
            six = self._query(servers, name, "AAAA", timeout)
        except DnsError:
            if not four.addresses:
                raise
            six = Resolved(tuple(each for each in earlier if ":" in each), four.ttl)
        answers = [each for each in (four, six) if each.addresses] or [four, six]
        return Resolved(in_order(four.addresses + six.addresses), min(each.ttl for each in answers))

    def _query(self, servers: Sequence[Server], name: str, kind: str, timeout: float) -> Resolved:
        from guestinit.sources.dns import nameserver

        failure: Optional[DnsError] = None
        for server in sorted(servers, key=lambda server: server != self._favourite):
            reply = nameserver.ask(server, name, kind, timeout)
            if reply is None:
                failure = failure or NoReplyError(f"DNS server {server[0]} does not answer")
            elif reply.code in ("NOERROR", "NXDOMAIN"):
                self._favourite = server
                source = "nxdomain" if reply.code == "NXDOMAIN" else "dns"
                return Resolved(reply.addresses, min(reply.ttl, LONGEST_TTL), source)
            elif reply.code == "REFUSED":
                failure = DeclinedError(f"DNS server {server[0]} refused to answer")
            else:
                failure = DnsError(f"DNS server {server[0]} failed or is out of reach")
        raise failure or DnsError("there is no DNS server")


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError:
        return ""


@lru_cache(maxsize=1)
def _parse_resolv_conf(text: str, _hostname: str) -> _System:
    """Where it names no domain, dnspython takes the host name's."""
    import dns.exception
    import dns.resolver

    system = dns.resolver.Resolver(configure=False)
    with contextlib.suppress(ValueError, dns.exception.DNSException):
        system.read_resolv_conf(io.StringIO(text, newline=None))
    domains = system.search or [each for each in [system.domain] if len(each) > 1]
    return _System(
        [(str(each), 53) for each in system.nameservers],
        [str(each) for each in domains if len(each) > 1],
        1 if system.ndots is None else system.ndots,
    )
