"""One pass over the addresses: observe, plan, apply, and report what the kernel then shows."""

import ipaddress
import pkgutil
from collections.abc import Collection
from typing import NamedTuple, Optional

from guestinit.addresses import listing, placement
from guestinit.addresses.backend import Backend
from guestinit.addresses.listing import Listing
from guestinit.addresses.model import IP, Assigned, Failure
from guestinit.addresses.pacing import Pacing
from guestinit.addresses.plan import Plan
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs.text import InputError
from guestinit.model import AddressStatus, Problem, is_address

NOT_ON_LX = "the platform does not let an LX zone change its addresses; use a VM or a native zone"
_FIGHT = (
    "something keeps removing it or its routes, so it is restored less often; "
    "tell the network manager to keep foreign addresses"
)
_MOUNTED = "mounts have no other way to {}; it goes once they have one, move or are unmounted"
_BACKENDS = {"ipadm": "ipadm:Ipadm", "netlink": "linux.backend:Netlink"}  # loaded when needed
_RETRY = 10


class Outcome(NamedTuple):
    statuses: tuple[AddressStatus, ...] = ()
    actions: tuple[dict[str, str], ...] = ()  # "attach", "restore" or "detach"
    problems: tuple[Problem, ...] = ()
    retry: Optional[float] = None  # seconds until another pass may achieve more
    leaving: frozenset[str] = frozenset()  # servers reached only through a detaching address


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

    def preview(
        self, listed: Optional[str], nics: Optional[str], servers: Collection[str]
    ) -> Outcome:
        """Changes nothing, sends nothing and needs no root."""
        return self.reconcile(listed, nics, servers, act=False)

    def reconcile(
        self, listed: Optional[str], nics: Optional[str], servers: Collection[str], act: bool = True
    ) -> Outcome:
        """Blocks for a bounded time. One call at a time."""
        if not self.config.addresses_enabled:
            return Outcome()
        found = self.read(listed)
        if self._backend_name == "none":
            return _refusal(found, NOT_ON_LX, None)
        kind = pkgutil.resolve_name(f"guestinit.addresses.{_BACKENDS[self._backend_name]}")
        backend = self._backend = self._backend or kind()
        work = _Pass(backend, self._pacing, found, nics, servers)
        try:
            return work.apply() if act else work.foresee()
        except (GuestinitError, OSError) as error:
            return _refusal(found, str(error), _RETRY)._replace(actions=tuple(work.actions))

    def read(self, listed: Optional[str]) -> Listing:
        try:
            found = listing.read(listed, self.config.addresses)
        except InputError as error:
            subject, _, cause = str(error).partition(": ")
            refusal = Problem(subject, f"{cause}; the list is refused, and what is attached stays")
            last = self._accepted
            return last._replace(problems=(refusal, *last.problems), complete=False)
        if self.config.overrides_error:
            return found._replace(complete=False)
        self._accepted = found
        return found


class _Pass:
    def __init__(
        self,
        backend: Backend,
        pacing: Pacing,
        found: Listing,
        nics: Optional[str],
        servers: Collection[str],
    ) -> None:
        self._backend, self._pacing = backend, pacing
        self._listing, self._nics = found, placement.read_nics(nics)
        # A zone may know a server by name alone.
        self._servers = {str(ipaddress.ip_address(each)) for each in servers if is_address(each)}
        self._tried: set[IP] = set()
        self._stranded: dict[IP, list[str]] = {}  # the servers that would be lost with each
        self._stuck: dict[IP, Failure] = {}
        self.actions: list[dict[str, str]] = []

    def foresee(self) -> Outcome:
        self._look()
        for wanted in self._plan.attach:
            self._note_arrival(wanted)
        for held in self._free_to_leave(probe=False):
            self._note("detach", held)
        return self._report()

    def apply(self) -> Outcome:
        self._look()
        self._attach()  # first, since an arrival may be a mount's other way to its server
        if self._plan.detach:
            self._detach()
            self._attach()  # what had to leave first
        if failure := self._backend.sweep(self._network, self._servers):
            self._plan.problems.append(Problem("addresses", failure.reason))
        return self._report()

    def _look(self) -> None:
        self._network = self._backend.observe()
        self._plan = Plan(self._listing, self._nics, self._servers, self._network, self._backend)

    def _attach(self) -> None:
        untried = (wanted for wanted in self._plan.attach if wanted.ip not in self._tried)
        if not (due := [wanted for wanted in untried if not self._pacing.pause(wanted)]):
            return
        failures = self._backend.attach(self._network, due)
        for wanted in due:
            self._tried.add(wanted.ip)
            self._pacing.record(wanted, failures.get(wanted.ip))
            if wanted.ip not in failures:
                self._note_arrival(wanted)
        self._look()
        if half_made := [a for a in self._network.addresses if a.ip in failures and not a.finished]:
            self._backend.detach(self._network, half_made, set())
            self._look()

    def _detach(self) -> None:
        free = self._free_to_leave(probe=True)
        self._stuck = self._backend.detach(self._network, free, self._servers)
        for held in free:
            if held.ip not in self._stuck:
                self._note("detach", held)
        self._look()

    def _free_to_leave(self, probe: bool) -> list[Assigned]:
        if (leaving := self._plan.detach) and self._servers:
            uses = self._backend.stranded(self._network, leaving, self._servers, probe)
            for held in leaving:
                if lost := sorted(server for source, server in uses if source == str(held.ip)):
                    self._stranded[held.ip] = lost
        return [held for held in leaving if held.ip not in self._stranded]

    def _note_arrival(self, wanted: Assigned) -> None:
        held = self._network.ours(wanted.ip)
        self._note("restore" if held and held.finished else "attach", wanted)

    def _note(self, action: str, about: Assigned) -> None:
        address, link = str(about.address), about.link.name
        self.actions.append({"action": action, "address": address, "interface": link})

    def _report(self) -> Outcome:
        plan, retries = self._plan, []
        for wanted in plan.attach:
            retries.append(self._pacing.retry(wanted))
            if failure := self._pacing.failure(wanted):
                plan.complain(wanted, "blocked", failure.reason)
            elif self._pacing.pause(wanted):
                plan.complain(wanted, "attaching", _FIGHT)
        for held in plan.detach:
            retries.append(_RETRY)
            if lost := self._stranded.get(held.ip):
                plan.complain(held, "detaching", _MOUNTED.format(", ".join(lost)))
            elif failure := self._stuck.get(held.ip):
                plan.complain(held, "detaching", failure.reason)
        return Outcome(
            tuple(plan.statuses.values()),
            tuple(self.actions),
            tuple(dict.fromkeys(plan.problems)),
            min(retries, default=None),
            frozenset(server for lost in self._stranded.values() for server in lost),
        )


def _refusal(found: Listing, reason: str, retry: Optional[float]) -> Outcome:
    statuses = (*found.all_as("blocked", reason), *found.invalid.values())
    problems = (Problem("addresses", reason),) if found.wanted or retry else ()
    return Outcome(statuses, (), found.problems + problems, retry)
