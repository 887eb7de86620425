"""The pure planner: from what is wanted and what is observed, to one decision for each volume."""

from typing import Optional

from guestinit.model import LOCAL, Finding, Mount, Verdict, Volume, Wanted
from guestinit.plan import actions, aliases, move, protection, vacated
from guestinit.plan.actions import Action
from guestinit.plan.arrive import arrive, choose
from guestinit.plan.causes import why
from guestinit.plan.data import Claim, Decision, Observed, Plan
from guestinit.plan.facts import Facts
from guestinit.plan.fence import fences, wait_behind
from guestinit.plan.follow import Follower
from guestinit.plan.locks import mind_locks
from guestinit.plan.pending import mind_announcements
from guestinit.plan.stragglers import mind_stragglers

__all__ = ["Action", "Claim", "Decision", "Observed", "Plan", "plan"]


def plan(wanted: Wanted, observed: Observed) -> Plan:
    facts = Facts(wanted, observed)
    follower = Follower(facts)
    decisions = [_decide(facts, follower, volume) for volume in wanted.volumes]
    for entry in wanted.invalid:
        source = "the configuration" if entry.origin == LOCAL else entry.origin
        path = entry.mountpoint or ""
        invalid = Decision(entry.name, path, "invalid", (), entry.origin)
        invalid = invalid.because("invalid", fault=entry.reason, source=source)
        decisions.append(invalid._replace(mount=facts.mount_at.get(path)))
    for path, mount in facts.mount_at.items():
        claim = facts.claim_on(mount)
        if claim and path not in facts.volume_at and (leaving := _leave(facts, claim, mount)):
            decisions.append(leaving)
    fenced = fences(facts, decisions)
    closed = {fence.address for fence in fenced if fence.is_closed}
    explained = (vacated.explain(facts, mind_announcements(facts, d)) for d in decisions)
    minded = (mind_stragglers(facts, decision) for decision in explained)
    held = tuple(_hold(facts, wait_behind(decision, closed)) for decision in minded)
    return Plan(held, tuple(facts.questions), fenced)


def _decide(facts: Facts, follower: Follower, volume: Volume) -> Decision:
    mount = facts.mount_at.get(volume.mountpoint)
    waiting = Decision(
        volume.name, volume.mountpoint, "waiting", origin=volume.origin, volume=volume
    )
    if mount is None:
        return arrive(facts, waiting, volume)

    claim = facts.claim_on(mount)
    if claim and claim.name != volume.name and not _is_renamed(facts, volume, mount):
        leaving = None if facts.candidates(volume).pending else _leave(facts, claim, mount)
        return leaving or waiting.because("predecessor", other=claim.name)
    mounted = waiting._replace(state="mounted", mount=mount)
    if volume.name in facts.observed.remounts and not volume.is_followed:
        here = facts.finding_on(mount, mount.address)
        trouble = not here.verdict.is_acceptable if here else None
        return choose(facts, mounted._replace(state="moving", trouble=trouble), volume, mount)
    alias, is_awaited = facts.alias_of(volume, mount), False
    if alias is None:
        alias, is_awaited = aliases.discover(facts, volume, mount)
    mounted = mounted._replace(alias=alias)
    if not mounted.has_its_export:
        if is_awaited:
            return mounted.because("checking the mount")._replace(state="waiting", trouble=None)
        return mounted.blocked("new export" if claim else "foreign export", export=mount.export)

    if obstacle := protection.obstacle(facts, mounted, mount):
        decision, here = protection.without(mounted, obstacle), Finding(Verdict.SAME)
    else:
        decision = mind_locks(facts, follower.follow(mounted, volume, mount), mount)
        here = facts.ask_about_mount(mount, mount.address)
    if volume.is_followed:
        return protection.mind_its_name(facts, decision, volume)
    if decision.state != "mounted" or here is None:
        return decision
    return _settle(facts, decision, volume, mount, is_proven=here.verdict is Verdict.SAME)


def _settle(
    facts: Facts, decision: Decision, volume: Volume, mount: Mount, is_proven: bool
) -> Decision:
    """What is left to do for a volume of ours that is where it should be."""
    claim = facts.claim_on(mount)
    if volume.name in facts.observed.notes.stopped:
        return decision._replace(action=actions.Start(mount.address, why("mounted again")))
    if decision.locks.stranded:
        return decision
    if mount.is_relayed and is_proven:
        action = actions.Remount(mount.address, why("ending a relay"), mount)
        return decision.because("relayed", address=mount.first_address)._replace(action=action)
    if claim is None and mount.mode != volume.mode:
        return decision.blocked("foreign mode", mode=mount.mode)
    changed = claim and (claim.mode, {*claim.options}) != (volume.mode, {*volume.options})
    if changed and facts.wanted.complete and is_proven:
        action = actions.Remount(mount.address, why("options changed"), mount)
        return decision.because("new options")._replace(action=action)
    if claim and claim.hidden and not decision.why:
        return decision.because("hides files", files=", ".join(map(ascii, claim.hidden)))
    return decision


def _is_renamed(facts: Facts, volume: Volume, mount: Mount) -> bool:
    listed = {candidate.address for candidate in facts.candidates(volume).found}
    return bool(facts.volume_of(mount) and listed & {mount.address, mount.first_address})


def _leave(facts: Facts, claim: Claim, mount: Mount) -> Optional[Decision]:
    """For a mount of ours that no valid entry asks for."""
    path = mount.mountpoint
    if claim.name in facts.invalid or path in facts.invalid_paths:
        return None
    leaving = Decision(claim.name, path, "unmounting", mount=mount).because("unlisted")
    if not facts.wanted.complete:
        return leaving.because("lists unread")._replace(state="mounted")
    if inner := facts.mounted_beneath.get(path):
        return leaving.because("holds a mount", path=inner)
    return leaving._replace(action=actions.Unmount(mount.address, why("no longer listed"), mount))


def _hold(facts: Facts, decision: Decision) -> Decision:
    """A pause stops changes, other than a remount that somebody asks for."""
    name = decision.name
    if not facts.is_paused(name) or decision.state == "invalid" or name in facts.observed.remounts:
        return decision
    if decision.action:
        decision = decision.because("held back", change=decision.action.why)
    paused = decision.above_all("paused" if name in facts.observed.paused else "all paused")
    stage = move.after(decision.stage, move.Event.HOLD)
    return paused._replace(state="paused", action=None, stage=stage)
