"""One pass over the addresses: observe, plan, apply, and report what the kernel then shows."""

import contextlib
import ipaddress
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Optional, cast

from guestinit.addresses import listing, nics, plan
from guestinit.addresses.backend import Backend
from guestinit.addresses.listing import Listing
from guestinit.addresses.model import IP, Address, Assigned, Network, Status
from guestinit.addresses.pacing import Pacing
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs.text import InputError
from guestinit.model import ADDRESSES_KEY, AddressStatus, Problem, is_address

NOT_ON_LX = "the platform does not let an LX zone change its addresses; use a VM or a native zone"
_BACKENDS = {"ipadm": "ipadm:Ipadm", "netlink": "linux.backend:Netlink"}  # loaded when needed
_RETRY = 10
_ROUNDS = 4  # attach, detach, attach what had to leave first, and look once more


class Outcome(NamedTuple):
    statuses: tuple[AddressStatus, ...] = ()
    actions: tuple[dict[str, str], ...] = ()  # "attach", "restore" or "detach"
    problems: tuple[Problem, ...] = ()
    retry: Optional[float] = None  # seconds until another pass may achieve more
    leaving: frozenset[str] = frozenset()  # servers reached only through a detaching address


@dataclass
class _Pass:
    listing: Listing
    nics: Sequence[nics.Nic]
    servers: Collection[IP]
    actions: list[dict[str, str]] = field(default_factory=list)
    stranded: Mapping[Assigned, set[IP]] = field(default_factory=dict)
    stuck: dict[IP, str] = field(default_factory=dict)  # why a detach failed

    def note(self, action: str, address: Address, link: str) -> None:
        self.actions.append({"action": action, "address": str(address), "interface": link})


class Addresses:
    """`listed` and `nics` are raw metadata values, and `servers` the addresses that mounts use.

    `listed` is None while it has never been read; then nothing is detached. `config` may be
    replaced between passes.
    """

    def __init__(self, config: Config, backend: str) -> None:
        self.config = config
        self._backend_name = backend
        self._backend: Optional[Backend] = None
        self._pacing = Pacing()
        self._accepted = Listing()

    def reconcile(
        self, listed: Optional[str], nics: Optional[str], servers: Collection[str]
    ) -> Outcome:
        """Blocks for a bounded time. One call at a time."""
        return self._run(listed, nics, servers, act=True)

    def preview(
        self, listed: Optional[str], nics: Optional[str], servers: Collection[str]
    ) -> Outcome:
        """Changes nothing, sends nothing and needs no root."""
        return self._run(listed, nics, servers, act=False)

    def _run(
        self, listed: Optional[str], described: Optional[str], servers: Collection[str], act: bool
    ) -> Outcome:
        if not self.config.addresses_enabled:
            return Outcome()
        # A zone may know a server by name alone.
        addresses = set(map(ipaddress.ip_address, filter(is_address, servers)))
        work = _Pass(self._read(listed, act), nics.read(described), addresses)
        if self._backend_name == "none":
            return _refusal(work, NOT_ON_LX, None)
        kind = pkgutil.resolve_name(f"guestinit.addresses.{_BACKENDS[self._backend_name]}")
        backend = self._backend = self._backend or kind()
        try:
            return self._apply(backend, work) if act else self._foresee(backend, work)
        except (GuestinitError, OSError) as error:
            return _refusal(work, str(error), _RETRY)

    def _read(self, listed: Optional[str], remember: bool) -> Listing:
        try:
            found = listing.read(listed, self.config.addresses)
        except InputError as error:
            subject, _, cause = str(error).partition(": ")
            refusal = Problem(subject, f"{cause}; the list is refused, and what is attached stays")
            found = self._accepted
            with contextlib.suppress(InputError):
                local = listing.read(None, self.config.addresses)
                if subject == ADDRESSES_KEY:
                    found = local._replace(wanted={**found.wanted, **local.wanted})
            return found._replace(problems=(refusal, *found.problems), complete=False)
        if self.config.overrides_error:
            return found._replace(complete=False)
        if remember:
            self._accepted = found
        return found

    def _foresee(self, backend: Backend, work: _Pass) -> Outcome:
        network = backend.observe()
        planned = plan.make(work.listing, work.nics, work.servers, network, backend.intact)
        for placed in planned.attach:
            work.note(_verb(network, placed.address), placed.address, placed.link)
        work.stranded = backend.stranded(network, planned.detach, work.servers, probe=False)
        for held in planned.detach:
            if held not in work.stranded:
                work.note("detach", held.address, held.link)
        return self._report(backend, work, planned)

    def _apply(self, backend: Backend, work: _Pass) -> Outcome:
        tried: set[IP] = set()
        judged = False
        for round_ in range(1, _ROUNDS + 1):
            network = backend.observe()
            planned = plan.make(work.listing, work.nics, work.servers, network, backend.intact)
            due = [
                placed
                for placed in planned.attach
                if placed.address.ip not in tried and not self._pacing.pause(placed)
            ]
            # Arrivals come first, since one may be a mount's other way to its server.
            if due and round_ < _ROUNDS:
                tried.update(placed.address.ip for placed in due)
                failures = backend.attach(network, due)
                for placed in due:
                    self._pacing.record(placed, failures.get(placed.address.ip))
                    if placed.address.ip not in failures:
                        work.note(_verb(network, placed.address), placed.address, placed.link)
            elif planned.detach and not judged and round_ < _ROUNDS:
                judged = True
                _detach(backend, work, network, planned.detach)
            else:
                break
        if failure := backend.sweep(network, work.servers):
            planned.problems.append(Problem("addresses", failure))
        return self._report(backend, work, planned)

    def _report(self, backend: Backend, work: _Pass, planned: plan.Plan) -> Outcome:
        statuses, problems, retries = planned.statuses, planned.problems, []

        def explain(ip: IP, state: str, reason: str) -> None:
            statuses[ip] = statuses[ip]._replace(state=state, reason=reason)
            problems.append(Problem(statuses[ip].address, reason))

        for ip, entry in work.listing.wanted.items():
            if warning := backend.warning(entry.gateway):
                explain(ip, statuses[ip].state, statuses[ip].reason or warning)
        for placed in planned.attach:
            retries.append(self._pacing.retry(placed))
            if failure := self._pacing.failure(placed):
                explain(placed.address.ip, "blocked", failure.reason)
            elif self._pacing.pause(placed):
                explain(placed.address.ip, "attaching", _FIGHT)
        for held in planned.detach:
            retries.append(_RETRY)
            if held in work.stranded:
                servers = ", ".join(sorted(map(str, work.stranded[held])))
                explain(held.address.ip, "detaching", _MOUNTED.format(servers))
            elif held.address.ip in work.stuck:
                explain(held.address.ip, "detaching", work.stuck[held.address.ip])
        return Outcome(
            tuple(cast(AddressStatus, status._asdict()) for status in statuses.values()),
            tuple(work.actions),
            tuple(dict.fromkeys(problems)),
            min(retries, default=None),
            frozenset(str(server) for lost in work.stranded.values() for server in lost),
        )


_FIGHT = (
    "something keeps removing it or its routes, so it is restored less often; "
    "tell the network manager to keep foreign addresses"
)
_MOUNTED = "mounts have no other way to {}; it goes once they have one, move or are unmounted"


def _detach(backend: Backend, work: _Pass, network: Network, leaving: Sequence[Assigned]) -> None:
    work.stranded = backend.stranded(network, leaving, work.servers, probe=True)
    free = [held for held in leaving if held not in work.stranded]
    failures = backend.detach(network, free, work.servers)
    for held in free:
        if held.address.ip in failures:
            work.stuck[held.address.ip] = failures[held.address.ip].reason
        else:
            work.note("detach", held.address, held.link)


def _verb(network: Network, address: Address) -> str:
    held = network.ours(address.ip)
    return "restore" if held and held.mark and held.mark.finished else "attach"


def _refusal(work: _Pass, reason: str, retry: Optional[float]) -> Outcome:
    blocked = [
        Status(str(entry.address), entry.interface, entry.kind, "blocked", reason)
        for entry in work.listing.wanted.values()
    ]
    problems = (Problem("addresses", reason),) if blocked or retry else ()
    statuses = tuple(
        cast(AddressStatus, status._asdict())
        for status in (*blocked, *work.listing.invalid.values())
    )
    return Outcome(statuses, tuple(work.actions), work.listing.problems + problems, retry)
