"""Locks: a planned move waits for those that it would harm, and stranded ones are freed."""

from collections.abc import Iterable
from typing import Optional

from guestinit.model import Mount, MountTable, Verdict
from guestinit.plan.actions import Action, Move, Unlock
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts
from guestinit.plan.move import Event, after

_STRANDED = "its move may have stranded version 3 locks on the server"


def mind_locks(facts: Facts, decision: Decision, mount: Mount) -> Decision:
    table, action = facts.observed.table, decision.action
    if not (table.stranded or table.locked or table.lost_locks):
        return decision
    members = [*facts.groups[mount.group].values()]
    # Mounts that are not ours were taken along, and have nobody else to look after them.
    ours = (mount, *(member for member in members if not facts.volume_of(member)))
    stranded = next((each for each in ours if each.device in table.stranded), None)
    lost = dict.fromkeys(filter(None, (table.lost_locks.get(each.device) for each in ours)))
    decision = decision._replace(
        stranded=bool(stranded),
        lost_locks="; ".join(lost) or None,
        awaits_locks=bool(lost) or any(each.device in table.recovering for each in ours),
    )
    here = facts.ask_about_mount(mount, mount.address)
    is_well = decision.state == "mounted" and here and here.verdict is Verdict.SAME
    if stranded and is_well and mount.mountpoint not in facts.observed.in_upkeep:
        action = Unlock(mount.address, _STRANDED, stranded)
        decision = decision._replace(cause="locks-stranded", reason=_STRANDED, action=action)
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
    decision = decision._replace(awaits_locks=True, stage=after(decision.stage, Event.HOLD))
    if action.kind != "move":
        step = "let the holder release its locks, or restart it; guestinit then frees them"
        return decision.because("locks-stranded", f"{_STRANDED}, and {held}", step)
    is_version_3 = action.is_same_server or all(mount.version == 3 for mount in action.mounts)
    harm = "strand" if is_version_3 else "lose"
    reason = f"the move to {action.address} waits, since it would {harm} a lock: {held}"
    step = "keep the old address; the move is made once the holder releases its locks for a moment"
    return decision.blocked("lock-held", reason, step)
