"""What to attach and detach, decided from plain data."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Callable, Optional

from guestinit.addresses import placement
from guestinit.addresses.listing import Listing
from guestinit.addresses.model import IP, SLOTS, Assigned, Floating, Network, Placed, Status
from guestinit.addresses.nics import Nic, spoofing_warning
from guestinit.errors import GuestinitError
from guestinit.model import Problem

KEPT = "kept until the list of addresses can be read in full"


@dataclass
class Plan:
    statuses: dict[IP, Status] = field(default_factory=dict)
    attach: list[Placed] = field(default_factory=list)  # absent, or present and not whole
    detach: list[Assigned] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def make(
    listing: Listing,
    nics: Sequence[Nic],
    servers: Collection[IP],
    network: Network,
    intact: Callable[[Network, Placed], bool],
) -> Plan:
    """`intact` says whether an attached address has everything that goes with it."""
    plan = Plan(dict(listing.invalid), problems=list(listing.problems))
    platform = {own.ip for nic in nics for own in nic.addresses}
    taken = {a.mark.slot for a in network.addresses if a.mark}
    slots = (slot for slot in range(SLOTS) if slot not in taken)

    for ip, entry in listing.wanted.items():
        held = network.ours(ip)
        try:
            _refuse_clash(ip, network, platform, servers)
            placed = _place(entry, network, nics, slots)
        except GuestinitError as error:
            on = next((a.link for a in network.addresses if a.address.ip == ip), None)
            plan.statuses[ip] = Status(str(entry.address), on, entry.kind, "blocked", str(error))
            plan.problems.append(Problem(str(entry.address), str(error)))
            continue
        link = network.link(placed.link)
        state, reason = "attaching", spoofing_warning(nics, link, ip)
        if reason:
            plan.problems.append(Problem(str(entry.address), reason))
        if held and (held.address, held.link) != (placed.address, placed.link):
            _leave(plan, held, f"it comes back as {placed.address} on {placed.link}")
            continue
        if not link.up:
            reason = f"{link.name} is down"
        elif held and _is_whole(held, placed) and intact(network, placed):
            state = "attached"
        else:
            plan.attach.append(placed)
        plan.statuses[ip] = Status(str(entry.address), link.name, entry.kind, state, reason)

    for held in network.addresses:
        ip = held.address.ip
        if not held.mark or ip in platform or held in plan.detach:
            continue
        if ip in plan.statuses:
            if not held.mark.finished and plan.statuses[ip].state != "attaching":
                plan.detach.append(held)
        elif listing.complete or not held.mark.finished:
            _leave(plan, held, None)
        else:
            plan.statuses[ip] = Status(
                str(held.address), held.link, held.mark.kind, "attached", KEPT
            )
    return plan


def _refuse_clash(ip: IP, network: Network, platform: set[IP], servers: Collection[IP]) -> None:
    if ip in platform:
        raise GuestinitError(
            "it is one of the guest's own addresses in sdc:nics, which are left alone"
        )
    other = next((a for a in network.addresses if a.address.ip == ip), None)
    if ip in servers and not other:
        raise GuestinitError("it is the address of a mounted volume's server")
    if other and not network.ours(ip):
        raise GuestinitError(
            f"somebody else put {other.address} on {other.link}, so it is left alone"
        )


def _place(entry: Floating, network: Network, nics: Sequence[Nic], slots: Iterator[int]) -> Placed:
    link = placement.choose(entry, network, nics)
    held = network.ours(entry.address.ip)
    slot = held.mark.slot if held and held.mark else next(slots, None)
    if slot is None:
        raise GuestinitError("too many earlier addresses are still waiting to be detached")
    return Placed(entry.address, link.name, slot, entry.kind, entry.gateway)


def _is_whole(held: Assigned, placed: Placed) -> bool:
    return held.mark is not None and held.mark.finished and held.mark.kind == placed.kind


def _leave(plan: Plan, held: Assigned, reason: Optional[str]) -> None:
    assert held.mark
    plan.detach.append(held)
    status = Status(str(held.address), held.link, held.mark.kind, "detaching", reason)
    plan.statuses[held.address.ip] = status
