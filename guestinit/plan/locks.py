"""Locks: a planned move waits for those that it would harm, and stranded ones are freed."""

from collections.abc import Iterable
from typing import Optional

from guestinit.model import Mount, MountTable, Verdict
from guestinit.plan.actions import Action, Move, Unlock
from guestinit.plan.causes import why
from guestinit.plan.data import Decision, Locks
from guestinit.plan.facts import Facts
from guestinit.plan.move import Event, after


def mind_locks(facts: Facts, decision: Decision, mount: Mount) -> Decision:
    table, action = facts.observed.table, decision.action
    if not (table.stranded or table.locked or table.lost_locks):
        return decision
    members = [*facts.groups[mount.group].values()]
    # Mounts that are not ours were taken along, and have nobody else to look after them.
    ours = (mount, *(member for member in members if not facts.volume_of(member)))
    stranded = next((each for each in ours if each.device in table.stranded), None)
    lost = dict.fromkeys(filter(None, (table.lost_locks.get(each.device) for each in ours)))
    awaited = bool(lost) or any(each.device in table.recovering for each in ours)
    decision = decision._replace(locks=Locks(bool(stranded), "; ".join(lost) or None, awaited))
    here = facts.ask_about_mount(mount, mount.address)
    is_well = decision.state == "mounted" and here and here.verdict is Verdict.SAME
    if stranded and is_well and mount.mountpoint not in facts.observed.in_upkeep:
        action = Unlock(mount.address, why("stranded"), stranded)
        decision = decision.because("stranded")._replace(action=action)
        held = in_the_way(table, (m for m in members if m.version == stranded.version), False)
    elif isinstance(action, Move) and action.planned:
        held = in_the_way(table, members, action.is_same_server)
    else:
        return decision
    return waiting(decision, action, held)._replace(action=None) if held else decision


def in_the_way(table: MountTable, mounts: Iterable[Mount], is_same_server: bool) -> Optional[str]:
    """Who holds a lock that a move would harm. Version 4 keeps them on the same running server."""
    harmed = (mount for mount in mounts if mount.version == 3 or not is_same_server)
    return next(filter(None, (table.locked.get(mount.device) for mount in harmed)), None)


def waiting(decision: Decision, action: Action, held: str) -> Decision:
    locks = decision.locks._replace(awaited=True)
    decision = decision._replace(locks=locks, stage=after(decision.stage, Event.HOLD))
    if action.kind != "move":
        return decision.because("stranded and held", held=held)
    is_version_3 = action.is_same_server or all(mount.version == 3 for mount in action.mounts)
    harm = "strand" if is_version_3 else "lose"
    return decision.blocked("lock held", address=action.address, harm=harm, held=held)
