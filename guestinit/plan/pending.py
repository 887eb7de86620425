"""Says why a mount is not at the address that has been announced for it."""

from functools import partial
from typing import Optional

from guestinit.model import PIN, Candidate, Candidates, Mount, Verdict, Volume, is_address
from guestinit.plan.causes import fault, why
from guestinit.plan.data import Decision, Pending
from guestinit.plan.facts import Facts


def mind_announcements(facts: Facts, decision: Decision) -> Decision:
    volume, mount = decision.volume, decision.mount
    # A zone's mount table may hold only the name that the mount was made with.
    if not (volume and mount and decision.has_its_export and is_address(mount.address)):
        return decision
    if (decision.alias and decision.alias.is_referred) or "%" in volume.host:  # no source has it
        return decision
    if not decision.trouble and facts.is_content(volume, mount):
        return decision
    listed = _announced(facts.observed.unpinned.get(volume.name), volume.host)
    if announced := _announced(facts.candidates(volume), mount.address):
        decision = _explain(facts, decision, volume, mount, announced)
    elif listed:
        decision = decision._replace(pending=Pending(listed.address))
    is_refused = decision.pending and decision.pending.is_refused
    if volume.origin == PIN and not decision.action and (listed or decision.trouble or is_refused):
        return _blame_the_pin(decision, volume, listed)
    return decision


def _announced(candidates: Optional[Candidates], address: str) -> Optional[Candidate]:
    """The first address of the live sources, unless one of them lists this one too."""
    live = [c for c in candidates.found if c.live] if candidates else []
    return None if address in (c.address for c in live) else next(iter(live), None)


def _explain(
    facts: Facts, decision: Decision, volume: Volume, mount: Mount, announced: Candidate
) -> Decision:
    is_going = decision.action and decision.action.address != mount.address
    address = decision.action.address if decision.action and is_going else announced.address
    finding = facts.finding_on(mount, address)
    is_refused = bool(finding and finding.verdict is not Verdict.SAME and not is_going)
    decision = decision._replace(pending=Pending(address, is_refused))
    if decision.state != "mounted" or any(w.topic == "stranded and held" for w in decision.why):
        return decision
    because = partial(decision.because, listed=announced, address=address)
    if decision.unprotected:
        return because("cannot follow", obstacle=decision.unprotected)
    if finding and is_refused:
        return because("refused", fault=fault(finding), detail=finding.detail)
    if finding and (anchor := next(iter(facts.anchors(volume, mount)), None)):
        unpin, relist = why("unpin", other=anchor.name), why("relist", anchor=anchor)
        return because("anchored", anchor=anchor, release=unpin if anchor.origin == PIN else relist)
    return because("checking")


def _blame_the_pin(decision: Decision, volume: Volume, listed: Optional[Candidate]) -> Decision:
    topic = "going to its pin" if decision.locks.awaited and decision.why else "pinned"
    other = why("while listed", listed=listed) if listed else ""
    return decision.above_all(topic, pin=volume.host, other=other)
