"""Says how things are for a mount, for as long as it stays at its address."""

from collections.abc import Mapping
from typing import Optional

from guestinit.model import Candidate, Finding, Mount, Verdict, Volume
from guestinit.plan.arrive import behind, misled, out_of_reach, remounting
from guestinit.plan.causes import fault
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts


def standing(
    facts: Facts,
    mounted: Decision,
    volume: Volume,
    mount: Mount,
    here: Optional[Finding],
    answers: Mapping[Candidate, Optional[Finding]],
) -> Decision:
    if here is None:
        return mounted._replace(trouble=None)
    mounted = mounted._replace(trouble=not here.verdict.is_acceptable)
    if here.verdict is Verdict.DIFFERENT:
        reason = f"{mount.address} no longer serves this volume: {here.detail}"
        step = (
            "if the volume has moved, announce its new address; only if it was replaced or "
            f"has migrated, {remounting(mounted)} accepts what is there now"
        )
        return mounted.because("another-volume", reason, step)._replace(state="stale")
    if here.verdict is Verdict.BEHIND:
        return behind(mounted, mount.address, here)._replace(state="stale")
    found = {candidate: finding for candidate, finding in answers.items() if finding}
    if refusal := _refusal(mounted, mount, found):
        return refusal
    said = {c.address: finding for c, finding in found.items() if finding.detail}
    others = [f"{address}: {finding.detail}" for address, finding in said.items()]
    if mounted.trouble:
        notes = facts.candidates(volume).notes
        reason = "; ".join([f"{mount.address}: {here.detail}", *others, *notes])
        return out_of_reach(mounted._replace(state="unreachable"), fault(here), reason)
    if first := here if here.detail else next(iter(said.values()), None):
        return mounted.because(fault(first), "; ".join(filter(None, [here.detail, *others])))
    return mounted


def _refusal(
    mounted: Decision, mount: Mount, found: Mapping[Candidate, Finding]
) -> Optional[Decision]:
    """Of another address, which answers and will not do."""
    for candidate, finding in found.items():
        address = candidate.address
        if finding.verdict is Verdict.BEHIND:
            return behind(mounted, address, finding)
        if finding.verdict is Verdict.RESTRICTED:
            reason = f"not moving to {address}: {finding.detail}"
            step = f"export {mount.export} to this guest at {address} as at {mount.address}"
            return mounted.blocked("fewer-rights", reason, step)
    for candidate, finding in found.items():
        is_doubtful = finding.verdict in (Verdict.DIFFERENT, Verdict.UNPROVEN)
        if is_doubtful and not candidate.needs_proof:  # or else the view may be split
            reason = f"not moving to {candidate.address}: {finding.detail}"
            return misled(mounted, candidate, finding, reason)
    return None
