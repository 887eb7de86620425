"""Minds the connections that a move does not take along.

Such a mount is followed all the same, since its others may be enough. It counts as unprotected,
and as blocked once one of them leads nowhere.
"""

from collections.abc import Sequence

from guestinit.model import Mount, listed
from guestinit.plan import protection
from guestinit.plan.causes import says, why
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts


def mind_stragglers(facts: Facts, decision: Decision) -> Decision:
    mount = decision.mount
    if not (mount and decision.has_its_export) or decision.unprotected:
        return decision
    if facts.observed.rescues:  # which is better made in part than refused
        return decision
    if trunks := facts.observed.table.trunks.get(mount.device):
        return _mind_trunks(facts, decision, mount, trunks)
    # A redirect knows the lock manager's connection only by its reserved port.
    has_lock_manager = mount.version == 3 and not mount.options.local_locks
    if has_lock_manager and mount.options.noresvport and mount.route.way == "redirect":
        decision = protection.without(decision, why("unreserved locks"))
        if mount.is_redirected and decision.state == "mounted":
            return decision.blocked("straggler", found=why("locks go to", address=mount.route.via))
    return decision


def _mind_trunks(facts: Facts, decision: Decision, mount: Mount, trunks: Sequence[str]) -> Decision:
    decision = protection.without(decision, why("trunks", addresses=listed(trunks)))
    findings = {at: facts.ask_about_mount(mount, at) for at in trunks if at != mount.address}
    for address, finding in findings.items():
        if finding and not finding.verdict.is_acceptable and decision.state == "mounted":
            return decision.blocked("straggler", found=says(address, finding))
    return decision
