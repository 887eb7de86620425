"""Says why a mount that works would not be followed if it moved."""

from guestinit.model import Mount, Verdict, Volume
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts


def obstacle(facts: Facts, mounted: Decision, mount: Mount) -> str:
    if mounted.alias and mounted.alias.is_referred:
        return f"its server has referred it to {mount.address}:{mount.export}; list that by name"
    if known := mount.options.obstacle or (mounted.volume and mounted.volume.obstacle()):
        return known
    if mounted.is_followed and not mount.group:
        return "this guest could move it only by remounting, which is for its owner to do"
    here = facts.ask_about_mount(mount, mount.address)
    is_refused = here and here.verdict is Verdict.REFUSED and mount.options.security != "sys"
    if here and (here.needs_credentials or is_refused):
        return (
            f"it uses sec={mount.options.security}, and its server will prove nothing with sec=sys"
        )
    return ""


def without(decision: Decision, why: str) -> Decision:
    reason = f"it is unprotected, and would not be followed if it moved: {why}"
    decision = decision._replace(unprotected=why, cause=decision.cause or "unprotected")
    return decision._replace(reason=decision.reason or reason)


def mind_its_name(facts: Facts, decision: Decision, volume: Volume) -> Decision:
    """Whoever made the mount may have had another resolver."""
    candidates = facts.candidates(volume)
    if decision.unprotected or candidates.found or not candidates.notes:
        return decision
    return without(decision, candidates.notes[0])
