"""Decides which new mounts of a vacated address may follow the moved ones, and says why not."""

from enum import Enum

from guestinit.model import ANY_SOURCE, Vacancy, Why, listed, nfs_source
from guestinit.plan.actions import MOUNTING
from guestinit.plan.causes import why
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts, where


class Occupant(Enum):
    NOBODY = "nobody"
    SAME = "same"  # the running server that the mounts now reach by another address
    OTHER = "other"


def admitted(vacancy: Vacancy, occupant: Occupant, ours: frozenset[str]) -> set[str]:
    """With nobody there, only the very words with which somebody made a mount that has moved can
    mean the moved server. `ours` are the mountpoints for which guestinit chose the address."""
    if occupant is not Occupant.NOBODY:
        return {ANY_SOURCE} if occupant is Occupant.SAME else set()
    theirs = (m for m in vacancy.mounts if m.is_shown and m.mountpoint not in ours)
    sources = {nfs_source(m.host, m.export) for m in theirs if m.host in ("", vacancy.address)}
    return sources | {f"{source}/" for source in sources}


def explain(facts: Facts, decision: Decision) -> Decision:
    """Only where another server has the address, since nobody else could be mounted there."""
    action, forwards = decision.action, facts.observed.table.forwards
    if isinstance(action, MOUNTING) and forwards.get(at := action.address, at) != at:
        return decision.blocked("forwarded", address=at)._replace(action=None)
    mount, taken = decision.mount, facts.observed.reoccupied
    for vacancy in facts.observed.table.vacancies:
        if not (mount and vacancy.address in taken and mount in vacancy.mounts):
            continue
        address, lack = vacancy.address, vacancy.unguarded
        topic, way = "unguarded" if lack else "vacated", _way_out(facts, vacancy)
        # Without the gate this may be such a mount, and then its source is right.
        if lack and decision.pending and decision.pending.address == address:
            return decision.because(topic, address=address, lack=lack, way=way)
        if decision.state == "mounted":
            return decision.also(topic, address=address, lack=lack, way=way)
    return decision


def _way_out(facts: Facts, vacancy: Vacancy) -> Why:
    """While one mount keeps the kernel's client, another that is made again gets it too."""
    first, *others = (mount for mount in vacancy.mounts if mount not in facts.submounts)
    owners = [v for v in map(facts.volume_of, (first, *others)) if v and not v.is_followed]
    paths = listed([where(mount) for mount in (first, *others)])
    if not owners:
        return why("unmount first", other=paths, address=first.address)
    return why("unmount all", other=paths) if others else why("remount", other=owners[0].name)
