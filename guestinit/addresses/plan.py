"""What to attach and detach, decided from plain data."""

from collections.abc import Sequence
from typing import Optional

from guestinit.addresses import placement
from guestinit.addresses.backend import Backend
from guestinit.addresses.listing import Listing
from guestinit.addresses.model import SLOTS, Assigned, Floating, Network, status
from guestinit.errors import GuestinitError
from guestinit.model import Problem

KEPT = "kept until the list of addresses can be read in full"


class Plan:
    def __init__(
        self,
        listing: Listing,
        nics: Sequence[placement.Nic],
        servers: set[str],
        network: Network,
        backend: Backend,
    ) -> None:
        self._network, self._nics, self._servers = network, nics, servers
        self.statuses, self.problems = dict(listing.invalid), list(listing.problems)
        self.attach: list[Assigned] = []  # absent, or present and not whole
        self.detach: list[Assigned] = []
        self._platform = {own.ip for nic in nics for own in nic.addresses}
        ours = [held for held in network.addresses if held.ours]
        taken = {held.slot for held in ours}
        self._slots = (slot for slot in range(SLOTS) if slot not in taken)
        for ip, entry in listing.wanted.items():
            try:
                self._want(self._place(entry), backend)
            except GuestinitError as error:
                on = next((a.link.name for a in network.addresses if a.ip == ip), None)
                self.statuses[ip] = status(entry.address, on, entry.kind, "blocked", str(error))
                self.problems.append(Problem(str(entry.address), str(error)))
        for held in ours:
            if held.ip not in self._platform and held not in self.detach:
                self._review(held, listing.complete)

    def complain(self, about: Assigned, state: str, reason: str) -> None:
        self._show(about, state, reason)
        self.problems.append(Problem(str(about.address), reason))

    def _place(self, entry: Floating) -> Assigned:
        """Raises GuestinitError if it must not, or cannot, go on this guest."""
        ip = entry.address.ip
        held = self._network.ours(ip)
        present = next((a for a in self._network.addresses if a.ip == ip), None)
        if ip in self._platform:
            raise GuestinitError(
                "it is one of the guest's own addresses in sdc:nics, which are left alone"
            )
        if str(ip) in self._servers and not present:
            raise GuestinitError("it is the address of a mounted volume's server")
        if present and not held:
            raise GuestinitError(
                f"somebody else put {present.address} on {present.link.name}, so it is left alone"
            )
        link = placement.choose(entry, self._network, self._nics)
        slot = held.slot if held else next(self._slots, None)
        if slot is None:
            raise GuestinitError("too many earlier addresses are still waiting to be detached")
        return Assigned(entry.address, link, True, slot, entry.kind, gateway=entry.gateway)

    def _want(self, wanted: Assigned, backend: Backend) -> None:
        held, link = self._network.ours(wanted.ip), wanted.link
        warning = placement.spoofing_warning(self._nics, link, wanted.ip) or backend.warning(wanted)
        if warning:
            self.problems.append(Problem(str(wanted.address), warning))
        if held and (held.address, held.link) != (wanted.address, link):
            self.detach.append(held)
            self._show(held, "detaching", f"it comes back as {wanted.address} on {link.name}")
        elif not link.up:
            self._show(wanted, "attaching", f"{link.name} is down")
        elif backend.is_whole(self._network, wanted):
            self._show(wanted, "attached", warning)
        else:
            self.attach.append(wanted)
            self._show(wanted, "attaching", warning)

    def _review(self, held: Assigned, is_list_complete: bool) -> None:
        """An address of ours goes if it is known to be unlisted, or is half made to no purpose."""
        if listed := self.statuses.get(held.ip):
            if not held.finished and listed["state"] != "attaching":
                self.detach.append(held)
        elif is_list_complete or not held.finished:
            self.detach.append(held)
            self._show(held, "detaching", None)
        else:
            self._show(held, "attached", KEPT)

    def _show(self, about: Assigned, state: str, reason: Optional[str]) -> None:
        self.statuses[about.ip] = status(about.address, about.link.name, about.kind, state, reason)
