"""Says how things are for a mount, for as long as it stays at its address."""

from collections.abc import Mapping
from typing import Optional

from guestinit.model import Candidate, Finding, Mount, Verdict, Volume
from guestinit.plan.arrive import behind, misled, remounting, step_to_reach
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
    found = {candidate.address: finding for candidate, finding in answers.items() if finding}
    said = [f"{address}: {finding.detail}" for address, finding in found.items() if finding.detail]
    doubted = (Verdict.DIFFERENT, Verdict.UNPROVEN)
    refused = [(c, f) for c, f in answers.items() if f and f.verdict in doubted]
    refused = [(c, f) for c, f in refused if not c.needs_proof]  # the view may be split
    if here.verdict is Verdict.DIFFERENT:
        reason = f"{mount.address} no longer serves this volume: {here.detail}"
        step = (
            "if the volume has moved, announce its new address; only if it was replaced or "
            f"has migrated, {remounting(mounted)} accepts what is there now"
        )
        return mounted._replace(state="stale", reason=reason, next=step, trouble=True)
    if here.verdict is Verdict.BEHIND:
        return behind(mounted._replace(trouble=True), mount.address, here)._replace(state="stale")
    trouble = not here.verdict.is_acceptable
    for address, finding in found.items():
        if finding.verdict is Verdict.BEHIND:
            return behind(mounted._replace(trouble=trouble), address, finding)
        if finding.verdict is Verdict.RESTRICTED:
            reason = f"not moving to {address}: {finding.detail}"
            step = f"export {mount.export} to this guest at {address} as at {mount.address}"
            return mounted._replace(state="blocked", reason=reason, next=step, trouble=trouble)
    if refused:
        candidate, finding = refused[0]
        reason = f"not moving to {candidate.address}: {finding.detail}"
        return misled(mounted._replace(trouble=trouble), candidate, reason)
    if trouble:
        notes = facts.candidates(volume).notes
        reason = "; ".join([f"{mount.address}: {here.detail}", *said, *notes])
        return mounted._replace(
            state="unreachable", reason=reason, next=step_to_reach(reason), trouble=True
        )
    return mounted._replace(reason="; ".join(filter(None, [here.detail, *said])) or None)
