"""A mount whose folder or export has gone has nothing to lose, and holds up no other's move."""

from typing import Optional

from guestinit.model import Mount, Verdict
from guestinit.plan.facts import Facts


def is_no_obstacle(
    facts: Facts, member: Mount, address: str, is_same_server: bool
) -> Optional[bool]:
    """For the mount that stands for a file system in its group, if an address disowns it. Another
    folder of that file system may stand for it instead. None while answers are awaited."""
    if (found := facts.ask_about_mount(member, address)) is None:
        return None
    if found.verdict not in (Verdict.DIFFERENT, Verdict.REFUSED) or not found.is_checked:
        return False
    there = {view: facts.ask_about_mount(view, address) for view in _views(facts, member)}
    if any(finding and finding.verdict is Verdict.SAME for finding in there.values()):
        return True
    # Another server may lack a folder because it is an older copy.
    rest = (view for view, f in there.items() if not (f and f.is_dead and is_same_server))
    here = [facts.ask_about_mount(view, view.address) for view in rest]
    if None in there.values() or (None in here and not _is_silent(facts, member.address)):
        return None
    return all(finding and finding.is_dead for finding in here)


def proven_views(facts: Facts, member: Mount, address: str) -> list[Mount]:
    """The one that stands for its file system there, or none if all are dead."""
    found = ((view, facts.finding_on(view, address)) for view in _views(facts, member))
    return [view for view, finding in found if finding and finding.verdict is Verdict.SAME][:1]


def _is_silent(facts: Facts, address: str) -> bool:
    answers = facts.observed.findings.items()
    return any(q.address == address and found.verdict is Verdict.SILENT for q, found in answers)


def _views(facts: Facts, member: Mount) -> list[Mount]:
    """It, and one mount of each other folder of its file system."""
    others = {m.export: m for m in facts.observed.table.nfs if m.device == member.device}
    return [member, *(mount for export, mount in others.items() if export != member.export)]
