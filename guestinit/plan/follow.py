"""Decides whether a mounted volume stays where it is, and if not, where it goes and how.

There is one function for each stage in `move.py` that a plan passes through. It returns the event
that leads on, or the decision with which the mount stays at that stage.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Optional, Union

from guestinit.model import (
    Candidate,
    Mount,
    Threat,
    Verdict,
    Volume,
    Why,
    former,
    is_address,
    is_same_family,
)
from guestinit.plan import actions, leftovers, staying
from guestinit.plan.causes import says, why
from guestinit.plan.data import Decision
from guestinit.plan.facts import Facts, where
from guestinit.plan.health import DEAD_AFTER
from guestinit.plan.move import TRANSITIONS, Event, Stage, after

_Outcome = Union[Event, Decision]


class Follower:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        # Worked out once for a group, however many volumes are in it.
        self.weigh_group = cache(partial(_weigh_group, facts))

    def follow(self, mounted: Decision, volume: Volume, mount: Mount) -> Decision:
        case, stage = _Case(self, mounted, volume, mount), Stage.STEADY
        while isinstance(outcome := _STAGES[stage](case), Event):
            stage = TRANSITIONS[stage, outcome]
        return outcome._replace(stage=after(stage, Event.LEAD) if case.is_asking else stage)


def _steady(case: "_Case") -> _Outcome:
    is_well = case.answering and not case.is_doubted and case.mount.route.is_whole
    return case.standing if is_well and not case.answers else Event.UNSETTLED


def _resolving(case: "_Case") -> _Outcome:
    if case.proven or case.is_asking:
        return Event.LEAD
    return Event.MENDABLE if _remedy(case) else case.standing


def _proving(case: "_Case") -> _Outcome:
    if case.proven:
        return Event.PROVEN
    return Event.MENDABLE if _remedy(case) else case.standing


def _draining(case: "_Case") -> _Outcome:
    """Another instance waits until we know how the old one is, and that it can do no harm."""
    is_known = case.here and not case.is_doubted
    if case.is_same_server or (is_known and case.threat is not Threat.MAY_WRITE):
        return Event.HARMLESS
    if case.answering:
        return case.standing
    return case.standing.because("draining", listed=case.proven[0])._replace(state="unreachable")


def _gathering(case: "_Case") -> _Outcome:
    if case.clear:
        is_anchored = case.answering and case.facts.anchors(case.volume, case.mount)
        return case.standing if is_anchored else Event.ALL_CLEAR
    is_awaited = any(case.passages[candidate].awaited for candidate in case.proven)
    return case.standing if is_awaited else Event.OBSTACLE


def _blocked(case: "_Case") -> _Outcome:
    volume, mount, new = case.volume, case.mount, case.proven[0]
    if case.answering and (trunked := case.facts.trunked_with(volume, mount)):
        return case.standing.blocked("trunked", other=where(trunked[0]))
    if case.mountable:
        return Event.REMOUNTABLE
    obstacle = case.passages[new].obstacle
    return case.standing.blocked("cannot move", address=new.address, obstacle=obstacle)


def _remounting(case: "_Case") -> _Outcome:
    mount, new = case.mount, case.mountable[0]
    spares_hooks = case.facts.may_relay(mount, new.address, case.answering) and not case.is_busy
    remount = actions.Remount(new.address, case.lead(new), mount, spares_hooks=spares_hooks)
    return case.going(new, remount)


def _switching(case: "_Case") -> _Outcome:
    new, members = case.clear[0], tuple(case.facts.sharing(case.mount))
    # One in doubt was to leave anyway, and a planned move would wait for replies that never come.
    is_planned = case.answering and not case.is_doubted
    move = actions.Move(new.address, case.lead(new), members, is_planned, case.is_same_server)
    if is_planned and not case.is_same_server:
        living = (v for m in members for v in leftovers.proven_views(case.facts, m, new.address))
        move = move._replace(proofs=tuple(case.facts.about(m, new.address) for m in living))
    elif not case.is_same_server:
        move = move._replace(needs_calm=case.threat is Threat.ASLEEP)
    return case.going(new, move)


def _mending(case: "_Case") -> _Outcome:
    return _remedy(case) or case.standing


_STAGES: dict[Stage, Callable[["_Case"], _Outcome]] = {
    Stage.STEADY: _steady,
    Stage.RESOLVING: _resolving,
    Stage.PROVING: _proving,
    Stage.DRAINING: _draining,
    Stage.GATHERING: _gathering,
    Stage.BLOCKED: _blocked,
    Stage.REMOUNTING: _remounting,
    Stage.SWITCHING: _switching,
    Stage.MENDING: _mending,
}


class _Case:
    """One mount, and what the servers have said of it. To make one raises its questions."""

    def __init__(self, follower: Follower, mounted: Decision, volume: Volume, mount: Mount) -> None:
        self.facts = facts = follower.facts
        self._weigh_group, self.volume, self.mount = follower.weigh_group, volume, mount
        self.is_busy = facts.observed.busy.get(mount.mountpoint)
        self.here = here = facts.ask_about_mount(mount, mount.address)
        self.answering = answering = here is None or here.verdict.is_acceptable
        self.is_doubted = answering and mount.address in facts.observed.doubted
        for candidate in self._alternatives(answering=False) if self.is_doubted else ():
            self.passage(candidate.address)  # so that the proof is ready if it is silent
        others = self._alternatives(answering)
        self.answers = answers = {c: facts.ask_about_mount(mount, c.address) for c in others}
        self.passages = {c: self.passage(c.address, answering) for c in answers}
        self.standing = staying.standing(facts, mounted, volume, mount, here, answers)

        self.is_asking = any(c.live and found is None for c, found in answers.items())
        proofs = {c: f for c, f in answers.items() if f and f.verdict is Verdict.SAME}
        running = [candidate for candidate, proof in proofs.items() if proof.is_same_server]
        self.is_same_server, self.proven = bool(running), running or [*proofs]
        self.clear = [c for c in self.proven if self.passages[c] == _Passage()]

    @property
    def threat(self) -> Threat:
        is_withdrawn = self.facts.is_withdrawn(self.volume, self.mount.address)
        return self.here.threat if self.here and not is_withdrawn else Threat.NONE

    @property
    def mountable(self) -> list[Candidate]:
        """The proven addresses from which we could mount it afresh."""
        ours = () if self.volume.is_followed else self.proven
        return [c for c in ours if not self.facts.rival_at(c.address, self.mount)]

    def lead(self, new: Candidate) -> Why:
        failure = says(self.mount.address, self.here) if self.here and not self.answering else ""
        return why("quote", text=[failure, why("lists", listed=new)])

    def going(self, new: Candidate, action: actions.Action) -> Decision:
        how = self.passages[new].obstacle or why("moving to", address=new.address)
        moving = self.standing.because("moving", how=how)._replace(state="moving", action=action)
        return moving._replace(trouble=self.is_doubted or moving.trouble)

    def passage(self, address: str, answering: bool = True) -> "_Passage":
        mount = self.mount
        if self.facts.may_relay(mount, address, answering) and self.is_busy is not False:
            passage = self._weigh_group(mount.group, mount.address, address)
            return passage if self.is_busy else _Passage(awaited=True)
        if not mount.group:
            return _Passage(obstacle=why("only remounting"))
        if not is_same_family(address, mount.address):
            return _Passage(obstacle=why("family"))
        return self._weigh_group(mount.group, "", address)

    def _alternatives(self, answering: bool) -> list[Candidate]:
        facts, volume, mount = self.facts, self.volume, self.mount
        candidates = facts.candidates(volume)
        others = [c for c in candidates.found if c.address != mount.address]
        if mount.is_relayed:  # to ask the address that the relay has taken interrupts it
            others = [c for c in others if c.live or c.address != mount.first_address]
        if not answering:
            return others
        if mount.address in facts.observed.leaving:
            return [c for c in others if c.address not in facts.observed.leaving]
        # A zone's mount table may hold only the name that the mount was made with.
        by_name = volume.host == mount.address and not is_address(mount.address)
        is_listed = facts.lists(volume, mount.address) or facts.is_content(volume, mount)
        if candidates.pending or by_name or is_listed:
            return []
        # A frozen source must not pull a mount back from an address that works.
        return [c for c in others if c.live and not c.needs_proof]


class _Passage(NamedTuple):
    """What stands between a group of mounts and an address."""

    awaited: bool = False
    obstacle: Optional[Why] = None


def _weigh_group(facts: Facts, group: str, only_at: str, address: str) -> _Passage:
    """Everything on the transports goes along, ours or not, so each must be known there."""
    members = (m for m in facts.groups[group].values() if only_at in ("", m.address))
    members = (m for m in members if not facts.is_replaced(m))
    findings = {m: facts.ask_about_mount(m, address) for m in members}
    if None in findings.values():
        return _Passage(awaited=True)
    is_same_server = any(finding and finding.is_same_server for finding in findings.values())
    for member, finding in findings.items():
        volume = facts.volume_of(member)
        if finding and not facts.is_enough(member, finding, is_same_server):
            refusal = why("companion", other=where(member), address=address, detail=finding.detail)
            if not (is_dead := leftovers.is_no_obstacle(facts, member, address, is_same_server)):
                return _Passage(awaited=True) if is_dead is None else _Passage(obstacle=refusal)
        if volume and facts.is_paused(volume.name):
            return _Passage(obstacle=why("paused companion", other=where(member)))
    return _Passage()


def _remedy(case: _Case) -> Optional[Decision]:
    """For a mount that no other address honours."""
    return _finish_the_move(case) or _renew(case) or _return_to_the_former(case)


def _finish_the_move(case: _Case) -> Optional[Decision]:
    mount = case.mount
    if mount.route.is_whole or not (case.here and case.answering):
        return None
    if case.passage(mount.address) != _Passage():
        return None
    is_disturbed = mount.route.condition == "disturbed"
    how = why("reloaded" if is_disturbed else "finishing")
    move = actions.Move(mount.address, how, tuple(case.facts.sharing(mount)))
    moving = case.standing.because("redirect lost" if is_disturbed else "moving", how=how)
    return moving._replace(state="moving", action=move)


def _renew(case: _Case) -> Optional[Decision]:
    if not (address := _renewed_at(case)):
        return None
    in_place = _in_place(case, address)
    if case.volume.is_followed and not in_place:
        return None
    action = actions.Remount(address, why("renewed"), case.mount, renews=True, in_place=in_place)
    renewing = case.standing.because("new handles", address=address)._replace(action=action)
    if in_place and not in_place.last_look:
        renewing = renewing.also("once dead", seconds=DEAD_AFTER)
    if address == case.mount.address:
        return renewing.also("once idle")._replace(state="stale")
    return renewing._replace(state="moving")


def _in_place(case: _Case, address: str) -> Optional[actions.InPlace]:
    """Not for a mount that works, nor while the kernel would send the new one after a moved one."""
    facts, mount = case.facts, case.mount
    if case.answering or not facts.observed.means.can_heal or address in facts.filed_under:
        return None
    binds = (m for m in facts.mount_at.values() if m.device == mount.device and m != mount)
    owned = ((bind, volume) for bind in binds if (volume := facts.volume_of(bind)))
    spared = (bind for bind, each in owned if not each.is_followed or facts.is_paused(each.name))
    last_look = facts.about(mount, address) if _is_dead(case, address) else None
    return actions.InPlace(tuple(spared), last_look)


def _is_dead(case: _Case, address: str) -> bool:
    """Whether its open files are lost for certain. A server that is starting refuses them for a
    while, and one that is silent may have them, for as long as the sources name it."""
    facts, mount, here = case.facts, case.mount, case.here
    found = facts.candidates(case.volume).found
    named = {c.address for c in found if c.live} or {c.address for c in found}
    findings = [facts.finding_on(mount, each) for each in named]
    is_gone = here and here.has_lasted and (here.lacks_root or here.verdict is Verdict.SILENT)
    is_refused = all(each and each.lacks_root and each.has_lasted for each in findings)
    return bool(is_gone and is_refused and address in named)


def _renewed_at(case: _Case) -> Optional[str]:
    """Where the volume is, with new handles, once it is clear that nobody honours the old."""
    facts, volume = case.facts, case.volume
    findings = {case.mount.address: case.here, **{c.address: f for c, f in case.answers.items()}}
    if None in findings.values() or facts.candidates(volume).pending:
        return None
    if not case.answering and volume.name not in facts.observed.looked_up:
        return None
    for address, finding in findings.items():
        is_refused = finding and finding.verdict is Verdict.DIFFERENT
        if is_refused and facts.accepts_new_handles(volume, address):
            export = facts.ask_about_export(volume.as_in(case.mount), address)
            # A server that is starting refuses every handle, until it has its exports.
            if export and export.offer and export.verdict is not Verdict.SAME:
                return address
    return None


def _return_to_the_former(case: _Case) -> Optional[Decision]:
    """A source that has been corrected leads back to the earlier volume."""
    earlier = case.volume._replace(name=former(case.volume.name))
    for candidate, finding in () if earlier.is_followed else case.answers.items():
        if earlier.name in case.facts.observed.notes.known and candidate.live and finding:
            export = case.facts.ask_about_export(earlier, candidate.address)
            if export and export.offer and export.verdict is Verdict.SAME:
                action = actions.Remount(candidate.address, why("former"), case.mount, renews=True)
                how = why("says", address=candidate.address, detail=action.why)
                moving = case.standing.because("moving", how=how)
                return moving._replace(state="moving", action=action)
    return None
