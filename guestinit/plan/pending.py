"""Says why a mount is not at the address that has been announced for it."""

from typing import Optional

from guestinit.model import PIN, Candidate, Candidates, Mount, Verdict, Volume, is_address
from guestinit.plan.arrive import remounting
from guestinit.plan.causes import fault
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
    if decision.state != "mounted" or decision.next:
        return decision
    listed = f"{announced.source} lists {address}"
    if decision.unprotected:
        step = f"keep {mount.address} until {remounting(decision)} has taken it there"
        reason = f"{listed}, but it cannot be followed: {decision.unprotected}"
        return decision.because("unprotected", reason, step)
    if finding and is_refused:
        step = f"keep {mount.address}; `guestinit check {volume.name} {address}` gives the cause"
        return decision.because(fault(finding), f"{listed}, but {finding.detail}", step)
    if finding and (anchor := next(iter(facts.anchors(volume, mount)), None)):
        shared = f"it shares its connection with {anchor.name}"
        reason = f"{listed}, but {shared}, which {anchor.origin} keeps at {mount.address}"
        step = f"give {anchor.name} the new address in {anchor.origin}"
        step = f"guestinit unpin {anchor.name}" if anchor.origin == PIN else step
        return decision.because("shared-connection", reason, step)
    return decision.because("checking", f"{listed}, which is being checked")


def _blame_the_pin(decision: Decision, volume: Volume, listed: Optional[Candidate]) -> Decision:
    pinned = f"it is pinned to {volume.host}"
    if listed:
        pinned += f", while {listed.source} lists {listed.address}"
    reason = "; ".join(filter(None, [pinned, decision.reason]))
    if decision.awaits_locks:  # on the way to the pinned address
        return decision._replace(cause=decision.cause or "pinned", reason=reason)
    step = f"unless the pin is right: guestinit unpin {volume.name}"
    return decision.because("pinned", reason, step)
