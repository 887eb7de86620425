"""The pure planner: from what is wanted and what is observed, to one decision for each volume."""

from typing import Optional

from guestinit.model import LOCAL, Finding, Mount, Verdict, Volume, Wanted
from guestinit.plan import actions, aliases, move, protection, vacated
from guestinit.plan.actions import Action
from guestinit.plan.arrive import arrive, choose
from guestinit.plan.causes import Cause
from guestinit.plan.data import Claim, Decision, Observed, Plan
from guestinit.plan.facts import Facts
from guestinit.plan.fence import fences, wait_behind
from guestinit.plan.follow import Follower
from guestinit.plan.locks import mind_locks
from guestinit.plan.pending import mind_announcements

__all__ = ["Action", "Claim", "Decision", "Observed", "Plan", "plan"]


def plan(wanted: Wanted, observed: Observed) -> Plan:
    facts = Facts(wanted, observed)
    follower = Follower(facts)
    decisions = [_decide(facts, follower, volume) for volume in wanted.volumes]
    for entry in wanted.invalid:
        source = "the configuration" if entry.origin == LOCAL else entry.origin
        path, step = entry.mountpoint or "", f"correct the entry for {entry.name} in {source}"
        invalid = Decision(entry.name, path, "invalid", entry.reason, step, entry.origin)
        decisions.append(invalid._replace(cause="invalid-entry", mount=facts.mount_at.get(path)))
    for path, mount in facts.mount_at.items():
        claim = facts.claim_on(mount)
        if claim and path not in facts.volume_at and (leaving := _leave(facts, claim, mount)):
            decisions.append(leaving)
    fenced = fences(facts, decisions) if observed.can_fence else frozenset()
    closed = {fence.address for fence in fenced if fence.is_closed}
    explained = (vacated.explain(facts, mind_announcements(facts, d)) for d in decisions)
    held = tuple(_hold(facts, wait_behind(decision, closed)) for decision in explained)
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
        reason = f"{claim.name} is still on its mountpoint"
        leaving = None if facts.candidates(volume).pending else _leave(facts, claim, mount)
        return leaving or waiting.because("mountpoint-taken", reason)
    mounted = waiting._replace(state="mounted", mount=mount)
    if volume.name in facts.observed.remounts and not volume.is_followed:
        return choose(facts, mounted._replace(state="moving"), volume, mount)
    alias, is_awaited = facts.alias_of(volume, mount), False
    if alias is None:
        alias, is_awaited = aliases.discover(facts, volume, mount)
    mounted = mounted._replace(alias=alias)
    if not mounted.has_its_export:
        if is_awaited:
            checking = mounted.because("checking", "checking what is there")
            return checking._replace(state="waiting", trouble=None)
        whose = "it is mounted from" if claim else "somebody else has mounted"
        reason = f"{whose} {mount.address}:{mount.export} there"
        return _needs_remount(mounted, "entry-changed" if claim else "mountpoint-taken", reason)

    here: Optional[Finding]
    if obstacle := protection.obstacle(facts, mounted, mount):
        decision, here = protection.without(mounted, obstacle), Finding(Verdict.SAME)
    else:
        decision = mind_locks(facts, follower.follow(mounted, volume, mount), mount)
        here = facts.ask_about_mount(mount, mount.address)
    if volume.is_followed:
        return protection.mind_its_name(facts, decision, volume)
    if decision.state != "mounted" or here is None:
        return decision
    if volume.name in facts.observed.stopped:
        return decision._replace(action=actions.Start(mount.address, "it is mounted again"))
    if decision.stranded:
        return decision
    if mount.is_relayed and here.verdict is Verdict.SAME:
        action = actions.Remount(mount.address, "to end its relay", mount)
        reason = f"it is relayed from {mount.first_address} until it can be remounted"
        return decision._replace(cause="relayed", reason=reason, action=action)
    if claim is None and mount.mode != volume.mode:
        reason = f"it was mounted {mount.mode}, and not by guestinit"
        return _needs_remount(decision, "mountpoint-taken", reason)
    changed = claim and (claim.mode, {*claim.options}) != (volume.mode, {*volume.options})
    if changed and facts.wanted.complete and here.verdict is Verdict.SAME:
        action = actions.Remount(mount.address, "its options changed", mount)
        return decision._replace(
            cause="entry-changed", reason="new options are pending", action=action
        )
    if claim and claim.hidden and not decision.reason:
        files = ", ".join(map(ascii, claim.hidden))
        reason = f"it hides local files that were there first: {files}"
        return decision._replace(cause="hides-files", reason=reason)
    return decision


def _is_renamed(facts: Facts, volume: Volume, mount: Mount) -> bool:
    listed = {candidate.address for candidate in facts.candidates(volume).found}
    return bool(facts.volume_of(mount) and listed & {mount.address, mount.first_address})


def _needs_remount(decision: Decision, cause: Cause, reason: str) -> Decision:
    step = f"if nothing needs that mount, `guestinit remount {decision.name}` replaces it"
    return decision.blocked(cause, reason, step)


def _leave(facts: Facts, claim: Claim, mount: Mount) -> Optional[Decision]:
    """For a mount of ours that no valid entry asks for."""
    path = mount.mountpoint
    if claim.name in facts.invalid or path in facts.invalid_paths:
        return None
    leaving = Decision(claim.name, path, "unmounting", mount=mount)
    leaving = leaving.because("unlisted", "it is no longer listed")
    if not facts.wanted.complete:
        kept = leaving.because("lists-unread", "kept until every list has been read")
        return kept._replace(state="mounted")
    if inner := facts.mounted_beneath.get(path):
        return leaving.because("in-use", f"it is no longer listed, but {inner} is mounted in it")
    return leaving._replace(action=actions.Unmount(mount.address, "no longer listed", mount))


def _hold(facts: Facts, decision: Decision) -> Decision:
    """A pause stops changes, other than a remount that somebody asks for."""
    name = decision.name
    if not facts.is_paused(name) or decision.state == "invalid" or name in facts.observed.remounts:
        return decision
    reason = decision.reason
    if decision.action:
        reason = f"a change is held back: {decision.action.why}"
    step = f"guestinit resume {name}" if name in facts.observed.paused else "guestinit resume"
    stage = move.after(decision.stage, move.Event.HOLD)
    paused = decision._replace(state="paused", cause="paused", reason=reason, next=step)
    return paused._replace(action=None, stage=stage)
