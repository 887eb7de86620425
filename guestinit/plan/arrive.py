"""Chooses the address to mount a volume from."""

from collections.abc import Sequence
from typing import Optional

from guestinit.model import OWN_FIREWALL, PIN, Candidate, Finding, Mount, Verdict, Volume, ancestors
from guestinit.plan import actions
from guestinit.plan.causes import Cause, fault
from guestinit.plan.data import ANYTHING, Decision, Replacement
from guestinit.plan.facts import Facts, where

NEW_HANDLES = "it is back with new file handles, as after a migration"


def arrive(facts: Facts, waiting: Decision, volume: Volume) -> Decision:
    """For a volume with nothing of NFS on its mountpoint."""
    path = volume.mountpoint
    if occupant := facts.observed.table.others.get(path):
        return _blocked(waiting, f"another file system ({occupant}) is on {path}", path)
    if hidden := facts.mounted_beneath.get(path):
        return _blocked(waiting, f"mounting it would hide the mount on {hidden}", hidden)
    for parent in ancestors(path):
        if parent in facts.volume_at and parent not in facts.mount_at:
            return waiting.because("parent-unmounted", f"{parent} must be mounted first")
    return choose(facts, waiting, volume)


def choose(
    facts: Facts, waiting: Decision, volume: Volume, replacing: Optional[Mount] = None
) -> Decision:
    request = facts.observed.remounts.get(volume.name)
    candidates = facts.candidates(volume)
    answers: dict[Candidate, Optional[Finding]] = {}
    taken = []
    for candidate in sorted(_of_its_family(volume, candidates.found), key=lambda c: not c.live):
        filed_under = facts.filed_under.get(candidate.address, [])
        if rivals := [m for m in filed_under if not replacing or m.device != replacing.device]:
            taken.append((candidate, rivals[0]))
        else:
            answers[candidate] = _examine(facts, volume, candidate.address, replacing)

    def is_renewed(candidate: Candidate, finding: Finding) -> bool:
        is_refused = finding.verdict is Verdict.DIFFERENT
        return is_refused and facts.accepts_new_handles(volume, candidate.address)

    def use(candidate: Candidate, finding: Finding) -> Decision:
        why = f"{candidate.source} lists {candidate.address}"
        if renews := is_renewed(candidate, finding):
            why = f"{why}; {NEW_HANDLES}"
        address, asked = candidate.address, request is not None
        is_sure = finding.verdict is Verdict.SAME or renews
        doubt = finding.detail if asked and not is_sure else ""
        found = _replacement(address, finding)
        if request and doubt and request.accepts not in (ANYTHING, found.key):
            return misled(
                waiting._replace(unconfirmed=found), candidate, finding, found.description
            )
        if replacing:
            remount = actions.Remount(address, "asked for", replacing, asked=asked, replaces=doubt)
            return waiting._replace(action=remount._replace(force=bool(request and request.force)))
        return waiting._replace(action=actions.Mount(address, why, finding, renews, asked, doubt))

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
        return waiting.because("checking", "looking for its server")._replace(trouble=None)

    stuck = waiting._replace(trouble=True)
    for candidate in (c for c, finding in offers.items() if not _is_unchecked(finding)):
        if (finding := offers[candidate]).verdict is Verdict.BEHIND:
            return behind(stuck, candidate.address, finding)
        return misled(stuck, candidate, finding, f"{candidate.address} now serves another volume")
    if taken:
        candidate, rival = taken[0]
        owner = facts.volume_of(rival)
        step = f"unmount {where(rival)}"
        step = f"guestinit remount {owner.name}" if owner and not owner.is_followed else step
        reason = (
            f"the kernel still files {where(rival)} under {candidate.address}, and would send "
            f"this volume to that server; to free the address, {step}"
        )
        return stuck.blocked("address-taken", reason, step)
    said = [f"{c.address}: {finding.detail}" for c, finding in answers.items() if finding]
    reason = "; ".join([*said, *candidates.notes]) or "no source gives an address"
    if volume.origin == PIN:
        step = f"unless the pin is right: guestinit unpin {volume.name}"
        return stuck.because("pinned", f"it is pinned to {volume.host}; {reason}", step)
    first = next(filter(None, answers.values()), None)
    return out_of_reach(stuck, fault(first) if first else "no-address", reason)


def out_of_reach(decision: Decision, cause: Cause, reason: str) -> Decision:
    step = "check the server and its network; guestinit keeps looking for it"
    if OWN_FIREWALL in reason:
        step = "let NFS out through this guest's firewall; guestinit keeps trying"
        cause = "filtered-port"
    return decision.because(cause, reason, step)


def _examine(
    facts: Facts, volume: Volume, address: str, replacing: Optional[Mount]
) -> Optional[Finding]:
    """A mount knows what the notes may not: its latest writes, and everything if they are lost."""
    noted = facts.ask_about_export(volume, address)
    if not (noted and noted.offer and noted.offer.is_checked):
        return noted
    if not (replacing and facts.volume_of(replacing)):
        return noted
    if (known := facts.ask_about_mount(replacing, address)) is None:
        return None
    is_open = noted.verdict is Verdict.UNPROVEN
    if known.verdict is Verdict.BEHIND or (is_open and (known.is_same_server or not noted.detail)):
        return noted._replace(verdict=known.verdict, detail=known.detail)
    return noted


def _replacement(address: str, finding: Finding) -> Replacement:
    root = finding.identity and finding.identity.root
    key = f"{address} {finding.verdict.value} {root.handle.hex() if root else ''}"
    if finding.verdict is Verdict.BEHIND:
        return Replacement(key, f"{address} has an older copy of the volume: {finding.detail}")
    doubt = f"{address} has not proved that it has the same volume"
    return Replacement(key, f"{doubt}: {finding.detail}")


def _is_unchecked(finding: Finding) -> bool:
    return bool(finding.offer and not finding.offer.is_checked)


def _of_its_family(volume: Volume, found: Sequence[Candidate]) -> Sequence[Candidate]:
    """To mount.nfs, `proto=tcp` asks for IPv4 and `proto=tcp6` for IPv6."""
    transport = volume.option("proto")
    return [
        c for c in found if transport and (":" in c.address) == transport.endswith("6")
    ] or found


def misled(decision: Decision, candidate: Candidate, finding: Finding, reason: str) -> Decision:
    """A wrong record is likelier than a new volume, and correcting it can do no harm."""
    step = f"correct {candidate.source}, which gives {candidate.address} for {decision.name}"
    if candidate.source == PIN:
        step = f"guestinit unpin {decision.name}"
    replace = f"only if the volume was replaced, {remounting(decision)} accepts it"
    return decision.blocked(fault(finding), f"{reason}; {step}; {replace}", step)


def behind(decision: Decision, address: str, finding: Finding) -> Decision:
    accepting = f"`guestinit remount --force --yes {decision.name}`"
    accepting = "mounting it again" if decision.is_followed else accepting
    step = f"bring back the server that has the latest data; or {accepting} accepts the loss"
    return decision.blocked("older-copy", _replacement(address, finding).description, step)


def remounting(decision: Decision) -> str:
    return "mounting it again" if decision.is_followed else f"`guestinit remount {decision.name}`"


def _blocked(waiting: Decision, reason: str, path: str) -> Decision:
    step = f"choose another mountpoint or, if nothing needs that mount: umount {path}"
    return waiting.blocked("mountpoint-taken", reason, step)
