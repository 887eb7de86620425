"""Says why a mount that works would not be followed if it moved."""

from typing import Optional

from guestinit.model import Mount, Verdict, Volume, Why
from guestinit.plan.causes import why
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts


def obstacle(facts: Facts, mounted: Decision, mount: Mount) -> Optional[Why]:
    if mounted.alias and mounted.alias.is_referred:
        return why("referred", address=mount.address, export=mount.export)
    if known := mount.options.obstacle or (mounted.volume and mounted.volume.obstacle()):
        return why("quote", text=known)
    if mounted.is_followed and not mount.group:
        return why("only its owner")
    here = facts.ask_about_mount(mount, mount.address)
    # A server that has never talked to us may take the kernel's credentials all the same.
    is_plain = mount.security.flavour == "sys" and not mount.security.transport
    is_known = mount.security.needs_handshake and mounted.name in facts.observed.notes.known
    is_refused = here and here.verdict is Verdict.REFUSED and not (is_plain or is_known)
    if here and (here.needs_credentials or is_refused):
        return why("security", detail=here.detail)
    return None


def without(decision: Decision, obstacle: Why) -> Decision:
    decision = decision._replace(unprotected=obstacle)
    return decision if decision.why else decision.because("unprotected", obstacle=obstacle)


def mind_its_name(facts: Facts, decision: Decision, volume: Volume) -> Decision:
    """Whoever made the mount may have had another resolver."""
    candidates = facts.candidates(volume)
    if volume.is_nameless and not decision.unprotected:
        return without(decision, why("nameless", address=volume.host))
    if decision.unprotected or candidates.found or not candidates.notes:
        return decision
    return without(decision, why("quote", text=candidates.notes[0]))
