"""Version 3 locks: a planned move waits for them, and stranded ones are freed after the rest."""

from typing import Optional

from guestinit.model import Mount, Verdict
from guestinit.plan.data import Action, Decision
from guestinit.plan.facts import Facts

_STRANDED = "its move may have stranded version 3 locks on the server"


def mind_locks(facts: Facts, decision: Decision, mount: Mount) -> Decision:
    table, action = facts.observed.table, decision.action
    if not (table.stranded or table.locked):
        return decision
    members = facts.groups[mount.group].values()
    # Mounts that are not ours were taken along, and have nobody else to look after them.
    ours = (mount, *(member for member in members if not facts.volume_of(member)))
    stranded = next((each for each in ours if each.device in table.stranded), None)
    decision = decision._replace(stranded=bool(stranded))
    here = facts.ask_about_mount(mount, mount.address)
    is_well = decision.state == "mounted" and here and here.verdict is Verdict.SAME
    if stranded and is_well and mount.mountpoint not in facts.observed.in_upkeep:
        action = Action("unlock", mount.address, _STRANDED, (stranded,))
        decision = decision._replace(reason=_STRANDED, action=action)
    elif not (action and action.planned):
        return decision
    held: Optional[str] = next(filter(None, (table.locked.get(m.device) for m in members)), None)
    return waiting(decision, action, held)._replace(action=None) if held else decision


def waiting(decision: Decision, action: Action, held: str) -> Decision:
    decision = decision._replace(awaits_locks=True)
    if action.kind == "unlock":
        step = "let the holder release its locks, or restart it; guestinit then frees them"
        return decision._replace(reason=f"{_STRANDED}, and {held}", next=step)
    reason = f"the move to {action.address} waits, since it would strand a lock: {held}"
    step = "keep the old address; the move is made once the holder releases its locks for a moment"
    return decision._replace(state="blocked", reason=reason, next=step)
