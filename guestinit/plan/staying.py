"""Says how things are for a mount, for as long as it stays at its address."""

from collections.abc import Mapping
from typing import Optional

from guestinit.model import Candidate, Finding, Mount, Verdict, Volume
from guestinit.plan.arrive import behind, misled, out_of_reach
from guestinit.plan.causes import fault, says, why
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
        return mounted.because("stale", detail=here.detail)._replace(state="stale")
    if here.verdict is Verdict.BEHIND:
        return behind(mounted, mount.address, here)._replace(state="stale")
    found = {candidate: finding for candidate, finding in answers.items() if finding}
    if refusal := _refusal(mounted, mount, found):
        return refusal
    said = {c.address: finding for c, finding in found.items() if finding.detail}
    if mounted.trouble:
        said = {mount.address: here, **said}
        return out_of_reach(mounted._replace(state="unreachable"), said, facts.candidates(volume))
    if first := here if here.detail else next(iter(said.values()), None):
        remarks = [here.detail, *map(says, said, said.values())]
        return mounted.because("remark", fault=fault(first), said=remarks)
    return mounted


def _refusal(
    mounted: Decision, mount: Mount, found: Mapping[Candidate, Finding]
) -> Optional[Decision]:
    """Of another address, which answers and will not do."""
    for candidate, finding in found.items():
        address, detail = candidate.address, finding.detail
        if finding.needs_word:
            topic = "behind" if finding.verdict is Verdict.BEHIND else "not moving"
            said = why(topic, address=address, detail=detail)
            return mounted.blocked("unvouched", fault=fault(finding), address=address, found=said)
        if finding.verdict is Verdict.BEHIND:
            return behind(mounted, address, finding)
        if finding.verdict is Verdict.RESTRICTED:
            export = mount.export
            return mounted.blocked("fewer rights", address=address, detail=detail, export=export)
    for candidate, finding in found.items():
        is_doubtful = finding.verdict in (Verdict.DIFFERENT, Verdict.UNPROVEN)
        if is_doubtful and not candidate.needs_proof:  # or else the view may be split
            refusal = why("not moving", address=candidate.address, detail=finding.detail)
            return misled(mounted, candidate, finding, refusal)
    return None
