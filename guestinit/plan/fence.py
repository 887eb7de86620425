"""Decides which addresses the kernel must not connect to, since a stranger may have them."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Optional

from guestinit.model import Fence, Mount, Verdict
from guestinit.plan.actions import MOUNTING
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts
from guestinit.plan.health import Event, Health, State, heard


def fences(facts: Facts, decisions: Sequence[Decision]) -> frozenset[Fence]:
    # A server that we never could check, as one that refuses our probes, would stay shut out.
    groups: dict[str, dict[str, list[Mount]]] = defaultdict(lambda: defaultdict(list))
    relayed_to = {mount.address for mount in facts.mount_at.values() if mount.is_relayed}
    for mount in facts.mount_at.values():
        if not (facts.observed.means.can_fence or mount.address in relayed_to):
            continue
        volume, here = facts.volume_of(mount), facts.finding_on(mount, mount.address)
        is_stranger = here and here.verdict in (Verdict.DIFFERENT, Verdict.BEHIND)
        if volume and (is_stranger or volume.name in facts.observed.notes.known):
            groups[mount.address][mount.group].append(mount)
    # What was asked for by a person may yet fail as busy, so it counts once the old mount is gone.
    mounting = (d.action for d in decisions if isinstance(d.action, MOUNTING))
    accepted = {a.address for a in mounting if a.renews or (a.asked and a.kind == "mount")}
    unreserved = {mount.address for mount in facts.observed.table.nfs if mount.options.noresvport}

    found = set()
    for address, there in groups.items():
        healths = [_health(facts, mounts) for mounts in there.values()]
        is_closed = address not in accepted and _is_closed(healths)
        ports = {mount.port for mounts in there.values() for mount in mounts}
        answers = (facts.finding_on(m, address) for mounts in there.values() for m in mounts)
        is_taken = bool(is_closed) and heard(filter(None, answers)) is not Event.SILENCE
        found |= {Fence(address, p, is_closed, address in unreserved, is_taken) for p in ports}
    return frozenset(found)


def wait_behind(decision: Decision, closed: Container[str]) -> Decision:
    """A new mount would need the fence open, and the mounts that it protects would follow."""
    action = decision.action
    if not (action and action.kind == "mount" and action.address in closed):
        return decision
    return decision.because("fenced", address=action.address)._replace(action=None)


def _is_closed(healths: Sequence[Health]) -> Optional[bool]:
    if any(health.is_fenced for health in healths):
        return True
    return None if any(health.state is State.UNKNOWN for health in healths) else False


def _health(facts: Facts, volumes: Sequence[Mount]) -> Health:
    """Of an address, as one group of mounts has found it. An answer that has been dropped, as after
    an action, no longer counts, so this goes by the findings that stand."""
    address, group = volumes[0].address, volumes[0].group
    found = [facts.ask_about_mount(mount, address) for mount in volumes]
    if all(f and f.verdict in (Verdict.DIFFERENT, Verdict.REFUSED) for f in found):
        visible = (m for m in facts.groups[group].values() if m.mountpoint and m.address == address)
        others = [facts.ask_about_mount(mount, address) for mount in visible]
        found += [f for f in others if f and f.verdict is not Verdict.BEHIND]
    return Health().after(heard(filter(None, found)), 0) if any(found) else Health()
