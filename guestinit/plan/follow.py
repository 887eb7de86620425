"""Decides whether a mounted volume stays where it is, and if not, where it goes and how."""

from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple, Optional

from guestinit.model import Candidate, Finding, Mount, Threat, Verdict, Volume, former, is_address
from guestinit.plan.arrive import NEW_HANDLES, behind, misled, remounting, step_to_reach
from guestinit.plan.data import Action, Decision, State
from guestinit.plan.facts import Facts, where

_RELOADED = "the firewall lost or changed its redirect, as a reload does"


class _Passage(NamedTuple):
    """What stands between a group of mounts and an address."""

    awaited: bool = False
    obstacle: Optional[str] = None


def _weigh_group(facts: Facts, group: str, only_at: str, address: str) -> _Passage:
    """Everything on the transports goes along, ours or not, so each must be known there."""
    members = (m for m in facts.groups[group].values() if only_at in ("", m.address))
    findings = {m: facts.ask_about_mount(m, address) for m in members}
    if None in findings.values():
        return _Passage(awaited=True)
    is_same_server = any(finding and finding.is_same_server for finding in findings.values())
    for member, finding in findings.items():
        volume = facts.volume_of(member)
        shared = f"it shares its connection with {where(member)}"
        if finding and not facts.is_enough(member, finding, is_same_server):
            return _Passage(obstacle=f"{shared}, of which {address} says: {finding.detail}")
        if volume and facts.is_paused(volume.name):
            return _Passage(obstacle=f"{shared}, which is paused")
    return _Passage()


def _awaiting_harmlessness(standing: Decision, mount: Mount, candidate: Candidate) -> Decision:
    reason = (
        f"{candidate.address} has the same data, but {mount.address} is another server, and may "
        "only be stalled with a write of ours in its queue"
    )
    step = (
        f"if {mount.address} is down for good, take it out of {candidate.source}; otherwise the "
        "move is made once it resets the connection, or has been silent for a lease"
    )
    return standing._replace(state="unreachable", reason=reason, next=step)


class Follower:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # Worked out once for a group, however many volumes are in it.
        self._weighed = cache(partial(_weigh_group, facts))

    def follow(self, mounted: Decision, volume: Volume, mount: Mount) -> Decision:
        here = self._facts.ask_about_mount(mount, mount.address)
        answering = here is None or here.verdict.is_acceptable
        is_doubted = answering and mount.address in self._facts.observed.doubted
        for candidate in self._alternatives(volume, mount, answering=False) if is_doubted else ():
            self._passage(mount, candidate.address)  # so that the proof is ready if it is silent
        answers = {
            candidate: self._facts.ask_about_mount(mount, candidate.address)
            for candidate in self._alternatives(volume, mount, answering)
        }
        passages = {c: self._passage(mount, c.address, answering) for c in answers}
        standing = self._standing(mounted, volume, mount, here, answers)
        if any(candidate.live and found is None for candidate, found in answers.items()):
            standing = standing._replace(has_lead=True)
        proven = [c for c, found in answers.items() if found and found.verdict is Verdict.SAME]
        same_server = [c for c in proven if (found := answers[c]) and found.is_same_server]
        is_withdrawn = self._facts.is_withdrawn(volume, mount.address)
        threat = here.threat if here and not is_withdrawn else Threat.NONE
        # Another instance waits until we know how the old one is, and that it can do no harm.
        if (
            not same_server
            and proven
            and (is_doubted or here is None or threat is Threat.MAY_WRITE)
        ):
            return _awaiting_harmlessness(standing, mount, proven[0]) if not answering else standing
        proven = same_server or proven

        def going(kind: str, candidate: Candidate) -> Decision:
            why = f"{candidate.source} lists {candidate.address}"
            if here and not answering:
                why = f"{mount.address}: {here.detail}; {why}"
            if kind == "move":
                # It was to leave anyway, and a planned move would wait for replies that never come.
                is_planned = answering and not is_doubted
                members = tuple(self._facts.sharing(mount))
                action = Action("move", candidate.address, why, members, planned=is_planned)
                if same_server:
                    action = action._replace(is_same_server=True)
                elif is_planned:
                    proofs = tuple(self._facts.about(m, candidate.address) for m in members)
                    action = action._replace(proofs=proofs)
                else:
                    action = action._replace(needs_calm=threat is Threat.ASLEEP)
            else:
                spares_hooks = self._facts.may_relay(mount, candidate.address, answering)
                action = Action("remount", candidate.address, why, (mount,))
                action = action._replace(spares_hooks=spares_hooks and not self._is_busy(mount))
            reason = passages[candidate].obstacle or f"moving to {candidate.address}"
            moving = standing._replace(state="moving", reason=reason, next=None, action=action)
            return moving._replace(has_lead=True, trouble=is_doubted or standing.trouble)

        for candidate in proven:
            if passages[candidate] == _Passage():
                if not (answering and self._facts.anchors(volume, mount)):
                    return going("move", candidate)
                return standing
        if any(passages[candidate].awaited for candidate in proven):
            return standing
        if proven and answering and (trunked := self._facts.trunked_with(volume, mount)):
            reason = f"the kernel keeps it at {mount.address}, with {where(trunked[0])}"
            step = f"unmount everything from {mount.address} at once"
            return standing._replace(state="blocked", reason=reason, next=step)
        for candidate in proven:
            filed_under = self._facts.filed_under.get(candidate.address, [])
            if (
                all(moved.device == mount.device for moved in filed_under)
                and not volume.is_followed
            ):
                return going("remount", candidate)
        if proven:
            reason = f"it cannot move to {proven[0].address}: {passages[proven[0]].obstacle}"
            step = f"`guestinit check {volume.name} {proven[0].address}` shows each mount's cause"
            return standing._replace(state="blocked", reason=reason, next=step)
        if mount.torn and here and answering and self._passage(mount, mount.address) == _Passage():
            why = _RELOADED if mount.disturbed else "finishing a move"
            action = Action("move", mount.address, why, tuple(self._facts.sharing(mount)))
            return standing._replace(state="moving", reason=action.why, action=action)
        findings = {mount.address: here, **{c.address: found for c, found in answers.items()}}
        if address := self._renewed_at(volume, mount, findings):
            action = Action("remount", address, NEW_HANDLES, (mount,), renews=True)
            state: State = "stale" if address == mount.address else "moving"
            reason = f"{address}: {NEW_HANDLES}, so it must be remounted"
            wait = "wait: it is remounted once it is idle" if state == "stale" else None
            return standing._replace(state=state, reason=reason, next=wait, action=action)
        if address := self._formerly_at(volume, answers):
            why = "it has the volume that was mounted before this one was accepted"
            action = Action("remount", address, why, (mount,), renews=True)
            reason = f"{address}: {why}"
            return standing._replace(state="moving", reason=reason, next=None, action=action)
        return standing

    def _formerly_at(
        self, volume: Volume, answers: Mapping[Candidate, Optional[Finding]]
    ) -> Optional[str]:
        """Where a source that has been corrected leads back to the earlier volume."""
        earlier = volume._replace(name=former(volume.name))
        for candidate, finding in answers.items():
            if earlier.name in self._facts.observed.noted and candidate.live and finding:
                export = self._facts.ask_about_export(earlier, candidate.address)
                if export and export.offer and export.verdict is Verdict.SAME:
                    return candidate.address
        return None

    def _renewed_at(
        self, volume: Volume, mount: Mount, findings: Mapping[str, Optional[Finding]]
    ) -> Optional[str]:
        """Where the volume is, with new handles, once it is clear that nobody honours the old."""
        facts, here = self._facts, findings[mount.address]
        if here is None or None in findings.values() or facts.candidates(volume).pending:
            return None
        if not here.verdict.is_acceptable and volume.name not in facts.observed.looked_up:
            return None
        for address, finding in findings.items():
            is_refused = finding and finding.verdict is Verdict.DIFFERENT
            if is_refused and facts.accepts_new_handles(volume, address):
                export = facts.ask_about_export(volume, address)
                # A server that is starting refuses every handle, until it has its exports.
                if export and export.offer and export.verdict is not Verdict.SAME:
                    return address
        return None

    def _alternatives(self, volume: Volume, mount: Mount, answering: bool) -> list[Candidate]:
        facts = self._facts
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

    def _is_busy(self, mount: Mount) -> Optional[bool]:
        return self._facts.observed.busy.get(mount.mountpoint)

    def _passage(self, mount: Mount, address: str, answering: bool = True) -> _Passage:
        if self._facts.may_relay(mount, address, answering) and self._is_busy(mount) is not False:
            passage = self._weighed(mount.group, mount.address, address)
            return passage if self._is_busy(mount) else _Passage(awaited=True)
        if not mount.group:
            return _Passage(obstacle="this guest can move it only by remounting")
        if (":" in address) != (":" in mount.address):
            return _Passage(obstacle="a mount cannot change between IPv4 and IPv6")
        return self._weighed(mount.group, "", address)

    def _standing(
        self,
        mounted: Decision,
        volume: Volume,
        mount: Mount,
        here: Optional[Finding],
        answers: dict[Candidate, Optional[Finding]],
    ) -> Decision:
        """How things are for as long as the mount stays."""
        if here is None:
            return mounted._replace(trouble=None)
        found = {candidate.address: finding for candidate, finding in answers.items() if finding}
        said = [
            f"{address}: {finding.detail}" for address, finding in found.items() if finding.detail
        ]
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
            return behind(mounted._replace(trouble=True), mount.address, here)._replace(
                state="stale"
            )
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
            notes = self._facts.candidates(volume).notes
            reason = "; ".join([f"{mount.address}: {here.detail}", *said, *notes])
            return mounted._replace(
                state="unreachable", reason=reason, next=step_to_reach(reason), trouble=True
            )
        return mounted._replace(reason="; ".join(filter(None, [here.detail, *said])) or None)
