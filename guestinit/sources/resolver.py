"""One lookup of one name, in the hosts file and then in DNS."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Optional, Union

from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.sources.hosts import from_hosts, in_order

if TYPE_CHECKING:
    from dns.message import Message
    from dns.name import Name

TIMEOUT = 2.0
SECOND_FAMILY_TIMEOUT = 0.5  # some servers ignore AAAA queries, and a move is waiting
HOSTS_TTL = 10
NEGATIVE_TTL = 30  # CNS's, for a server that gives none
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


class Resolver:
    """Safe to call from several threads. A name that ends in a dot takes no search domain."""

    def __init__(self, settings: DnsSettings) -> None:
        self._settings = settings
        self._favourite: Optional[Server] = None  # so that a dead first server delays only once

    def resolve_several(self, earlier: Mapping[str, Sequence[str]]) -> dict[str, Outcome]:
        """Leaves out the rest once `TIMEOUT` has passed, so that others can take them up."""
        outcomes: dict[str, Outcome] = {}
        deadline = time.monotonic() + TIMEOUT
        for name, addresses in earlier.items():
            try:
                outcomes[name] = self.resolve(name, addresses)
            except Exception as error:
                outcomes[name] = error
            if time.monotonic() >= deadline:
                break
        return outcomes

    def resolve(self, name: str, earlier: Sequence[str] = ()) -> Resolved:
        listed = from_hosts(self._settings.hosts_file, name)
        if listed:
            return Resolved(listed, HOSTS_TTL, "hosts")
        servers, spellings = self._configuration(name)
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

    def _configuration(self, name: str) -> tuple[Sequence[Server], list["Name"]]:
        """Read each time, since DHCP rewrites it."""
        import dns.exception
        import dns.name
        import dns.resolver

        system = dns.resolver.Resolver(configure=False)
        try:
            with self._settings.resolv_conf.open(encoding="utf-8-sig", errors="replace") as file:
                system.read_resolv_conf(file)
        except (OSError, ValueError, dns.exception.DNSException):
            pass
        servers = self._settings.nameservers or [(str(each), 53) for each in system.nameservers]
        if not servers:
            raise DnsError(f"{self._settings.resolv_conf} names no usable DNS server")
        bare = dns.name.from_text(name)
        if name.endswith("."):
            return servers, [bare]
        whole = bare.relativize(dns.name.root)
        domains = system.search or [each for each in [system.domain] if len(each) > 1]
        fitting = (each for each in domains if len(name) + len(str(each)) < 254)
        searched = [whole.concatenate(domain) for domain in fitting]
        dots = 1 if system.ndots is None else system.ndots
        return servers, [bare, *searched] if name.count(".") >= dots else [*searched, bare]

    def _both_families(
        self, servers: Sequence[Server], name: "Name", earlier: Sequence[str]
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

    def _query(
        self, servers: Sequence[Server], name: "Name", kind: str, timeout: float
    ) -> Resolved:
        import dns.exception
        import dns.resolver

        failure: Optional[DnsError] = None
        for server in sorted(servers, key=lambda server: server != self._favourite):
            resolver = dns.resolver.Resolver(configure=False)
            resolver.port = server[1]
            resolver.nameservers = [server[0]]
            resolver.timeout = resolver.lifetime = timeout
            try:
                answer = resolver.resolve(name, kind, raise_on_no_answer=False)
            except dns.resolver.NXDOMAIN as error:
                self._favourite = server
                return Resolved((), _negative_ttl(error.response(name)), "nxdomain")  # type: ignore[no-untyped-call]
            except dns.exception.Timeout:
                failure = failure or NoReplyError(f"DNS server {server[0]} does not answer")
            except (dns.exception.DNSException, OSError) as error:
                if str(error).endswith("REFUSED"):
                    failure = DeclinedError(f"DNS server {server[0]} refused to answer")
                else:
                    failure = DnsError(f"DNS server {server[0]} failed or is out of reach")
            else:
                self._favourite = server
                if answer.rrset is None:
                    return Resolved((), _negative_ttl(answer.response))
                ttl = min(answer.chaining_result.minimum_ttl, LONGEST_TTL)
                return Resolved(tuple(record.address for record in answer.rrset), ttl)
        raise failure or DnsError("there is no DNS server")


def _negative_ttl(response: "Message") -> float:
    soas = [rrset for rrset in response.authority if rrset.rdtype.name == "SOA"]
    return min(soas[0].ttl, int(soas[0][0].minimum)) if soas else NEGATIVE_TTL
