"""Chooses the address to mount a volume from."""

from collections.abc import Mapping, Sequence
from typing import Optional

from guestinit.model import (
    OWN_FIREWALL,
    PIN,
    Candidate,
    Candidates,
    Finding,
    Mount,
    Verdict,
    Volume,
    Why,
    ancestors,
)
from guestinit.plan import actions
from guestinit.plan.causes import fault, says, why
from guestinit.plan.data import ANYTHING, Decision, Replacement
from guestinit.plan.facts import Facts, where


def arrive(facts: Facts, waiting: Decision, volume: Volume) -> Decision:
    """For a volume with nothing of NFS on its mountpoint."""
    path = volume.mountpoint
    if occupant := facts.observed.table.others.get(path):
        return waiting.blocked("occupied", kind=occupant, path=path)
    if hidden := facts.mounted_beneath.get(path):
        return waiting.blocked("would hide", path=hidden)
    for parent in ancestors(path):
        if parent in facts.volume_at and parent not in facts.mount_at:
            return waiting.because("parent", path=parent)
    return choose(facts, waiting, volume)


def choose(
    facts: Facts, waiting: Decision, volume: Volume, replacing: Optional[Mount] = None
) -> Decision:
    request = facts.observed.remounts.get(volume.name)
    candidates = facts.candidates(volume)
    answers: dict[Candidate, Optional[Finding]] = {}
    taken = []
    for candidate in sorted(_of_its_family(volume, candidates.found), key=lambda c: not c.live):
        if rival := facts.rival_at(candidate.address, replacing):
            taken.append((candidate, rival))
        else:
            answers[candidate] = _examine(facts, volume, candidate.address, replacing)

    def is_renewed(candidate: Candidate, finding: Finding) -> bool:
        is_refused = finding.verdict is Verdict.DIFFERENT
        return is_refused and facts.accepts_new_handles(volume, candidate.address)

    def use(candidate: Candidate, finding: Finding) -> Decision:
        lead = why("lists", listed=candidate)
        if renews := is_renewed(candidate, finding):
            lead = why("quote", text=[lead, why("renewed")])
        address, asked = candidate.address, request is not None
        is_sure = finding.verdict is Verdict.SAME or renews
        doubt = finding.detail if asked and not is_sure else ""
        found = _replacement(address, finding)
        if request and doubt and request.accepts not in (ANYTHING, found.key):
            unconfirmed = waiting._replace(unconfirmed=found)
            if finding.verdict is Verdict.BEHIND:
                return behind(unconfirmed, address, finding)
            return misled(unconfirmed, candidate, finding, found.description)
        if replacing:
            remount = actions.Remount(
                address, why("asked for"), replacing, asked=asked, replaces=doubt
            )
            return waiting._replace(action=remount._replace(force=bool(request and request.force)))
        return waiting._replace(action=actions.Mount(address, lead, finding, renews, asked, doubt))

    # The volume that we remember beats any other, and a live source beats a frozen one.
    offers = {c: finding for c, finding in answers.items() if finding and finding.offer}
    for candidate, finding in offers.items():
        if finding.verdict is Verdict.SAME:
            return use(candidate, finding)
    offers = {c: finding for c, finding in offers.items() if not c.needs_proof}
    awaited = candidates.pending or None in answers.values()
    for candidate, finding in sorted(offers.items(), key=lambda each: _is_unchecked(each[1])):
        is_new = finding.verdict is Verdict.UNPROVEN and not finding.detail
        is_named = candidate.live and finding.verdict not in (Verdict.BEHIND, Verdict.DIFFERENT)
        is_believed = is_named or request is not None or is_renewed(candidate, finding)
        if (candidate.live and is_new) or (
            not awaited and (is_believed or finding.verdict is Verdict.UNPROVEN)
        ):
            return use(candidate, finding)
    if awaited:
        return waiting.because("looking")._replace(trouble=None)

    stuck = waiting._replace(trouble=True)
    for candidate in (c for c, finding in offers.items() if not _is_unchecked(finding)):
        if (finding := offers[candidate]).verdict is Verdict.BEHIND:
            return behind(stuck, candidate.address, finding)
        return misled(stuck, candidate, finding, why("replaced", address=candidate.address))
    if taken:
        candidate, rival = taken[0]
        owner = facts.volume_of(rival)
        way = why("unmount", other=where(rival))
        if owner and not owner.is_followed:
            way = why("remount", other=owner.name)
        return stuck.blocked(
            "address taken", other=where(rival), address=candidate.address, way=way
        )
    said = {candidate.address: finding for candidate, finding in answers.items() if finding}
    stuck = out_of_reach(stuck, said, candidates)
    return stuck.above_all("pinned", pin=volume.host, other="") if volume.origin == PIN else stuck


def out_of_reach(decision: Decision, said: Mapping[str, Finding], sources: Candidates) -> Decision:
    reasons = [*map(says, said, said.values()), *sources.notes] or why("no address")
    if any(OWN_FIREWALL in finding.detail for finding in said.values()):
        return decision.because("own firewall", said=reasons)
    cause = next(map(fault, said.values()), "no-address")
    return decision.because("out of reach", fault=cause, said=reasons)


def _examine(
    facts: Facts, volume: Volume, address: str, replacing: Optional[Mount]
) -> Optional[Finding]:
    """A mount knows what the notes may not: its latest writes, and everything if they are lost."""
    noted = facts.ask_about_export(volume, address)
    if not (noted and noted.offer and noted.offer.is_checked):
        return noted
    if not (replacing and facts.volume_of(replacing)):
        return _as_the_detached_know_it(facts, volume, address, noted)
    if (known := facts.ask_about_mount(replacing, address)) is None:
        return None
    is_open = noted.verdict is Verdict.UNPROVEN
    if known.verdict is Verdict.BEHIND or (is_open and (known.is_same_server or not noted.detail)):
        return noted._replace(verdict=known.verdict, detail=known.detail)
    return noted


def _as_the_detached_know_it(
    facts: Facts, volume: Volume, address: str, noted: Finding
) -> Optional[Finding]:
    """A mount of it that was unmounted in use knows its latest writes too."""
    place = volume.mountpoint, volume.export
    for mount in (m for m in facts.observed.table.nfs if m.is_detached):
        if (mount.last_mountpoint, mount.export) == place:
            if (known := facts.ask_about_mount(mount, address)) is None:
                return None
            if known.verdict is Verdict.BEHIND:
                return noted._replace(verdict=known.verdict, detail=known.detail)
    return noted


def _replacement(address: str, finding: Finding) -> Replacement:
    root = finding.identity and finding.identity.root
    key = f"{address} {finding.verdict.value} {root.handle.hex() if root else ''}"
    topic = "behind" if finding.verdict is Verdict.BEHIND else "unproven"
    return Replacement(key, why(topic, address=address, detail=finding.detail))


def _is_unchecked(finding: Finding) -> bool:
    return bool(finding.offer and not finding.offer.is_checked)


def _of_its_family(volume: Volume, found: Sequence[Candidate]) -> Sequence[Candidate]:
    """To mount.nfs, `proto=tcp` asks for IPv4 and `proto=tcp6` for IPv6."""
    transport = volume.option("proto")
    return [
        c for c in found if transport and (":" in c.address) == transport.endswith("6")
    ] or found


def misled(decision: Decision, candidate: Candidate, finding: Finding, found: Why) -> Decision:
    topic = "misled by a pin" if candidate.source == PIN else "misled"
    return decision.blocked(topic, fault=fault(finding), found=found, listed=candidate)


def behind(decision: Decision, address: str, finding: Finding) -> Decision:
    return decision.blocked("older copy", found=_replacement(address, finding).description)
