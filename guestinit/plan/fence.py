"""Decides which addresses the kernel must not connect to, since a stranger may have them."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Optional

from guestinit.model import Fence, Mount, Verdict
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts


def fences(facts: Facts, decisions: Sequence[Decision]) -> frozenset[Fence]:
    # A server that we never could check, as one that refuses our probes, would stay shut out.
    groups: dict[str, dict[str, list[Mount]]] = defaultdict(lambda: defaultdict(list))
    for mount in facts.mount_at.values():
        volume, here = facts.volume_of(mount), facts.finding_on(mount, mount.address)
        is_stranger = here and here.verdict in (Verdict.DIFFERENT, Verdict.BEHIND)
        if volume and (is_stranger or volume.name in facts.observed.noted):
            groups[mount.address][mount.group].append(mount)
    # What was asked for by a person may yet fail as busy, so it counts once the old mount is gone.
    actions = filter(None, (decision.action for decision in decisions))
    accepted = {a.address for a in actions if a.renews or (a.asked and a.kind == "mount")}
    unreserved = {mount.address for mount in facts.observed.table.nfs if mount.noresvport}

    found = set()
    for address, there in groups.items():
        doubts = {_is_in_doubt(facts, mounts) for mounts in there.values()}
        is_in_doubt = True if True in doubts else None if None in doubts else False
        is_closed = address not in accepted and is_in_doubt
        ports = {mount.port for mounts in there.values() for mount in mounts}
        answers = (facts.finding_on(m, address) for mounts in there.values() for m in mounts)
        is_taken = bool(is_closed) and any(f and f.verdict is not Verdict.SILENT for f in answers)
        found |= {Fence(address, p, is_closed, address in unreserved, is_taken) for p in ports}
    return frozenset(found)


def wait_behind(decision: Decision, closed: Container[str]) -> Decision:
    """A new mount would need the fence open, and the mounts that it protects would follow."""
    action = decision.action
    if not (action and action.kind == "mount" and action.address in closed):
        return decision
    reason = f"{action.address} is fenced off, since it does not serve a volume mounted from there"
    step = "correct that volume's source, or remount it; `guestinit status` shows which it is"
    return decision._replace(reason=reason, next=step, action=None)


def _is_in_doubt(facts: Facts, volumes: Sequence[Mount]) -> Optional[bool]:
    """One mount that is known there vouches for the server, even if other exports have gone.
    An older copy would take writes, so that closes the fence whatever the others say."""
    address, group = volumes[0].address, volumes[0].group
    found = [facts.ask_about_mount(mount, address) for mount in volumes]
    if not any(found):
        return None
    if any(f and f.verdict is Verdict.BEHIND for f in found):
        return True
    if all(f and f.verdict in (Verdict.DIFFERENT, Verdict.REFUSED) for f in found):
        visible = (m for m in facts.groups[group].values() if m.mountpoint and m.address == address)
        found += [facts.ask_about_mount(mount, address) for mount in visible]
    return not any(f and (f.verdict.is_acceptable or not f.is_checked) for f in found)
