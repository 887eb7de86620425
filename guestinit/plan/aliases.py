"""On version 4 the mount table shows where symlinks and referrals have led, not what was asked."""

from typing import Optional

from guestinit.model import Mount, Verdict, Volume
from guestinit.plan.data import Alias
from guestinit.plan.facts import Facts


def discover(facts: Facts, volume: Volume, mount: Mount) -> tuple[Optional[Alias], bool]:
    """For a mount that we have no note of. Also says whether an answer is still awaited."""
    if mount.version != 4 or volume.is_followed or facts.claim_on(mount):
        return None, False
    listed = [candidate.address for candidate in facts.candidates(volume).found]
    elsewhere = (facts.finding_on(mount, address) for address in listed if address != mount.address)
    is_refused = any(f and f.verdict in (Verdict.DIFFERENT, Verdict.REFUSED) for f in elsewhere)
    if mount.export == volume.export and not is_refused:
        return None, False
    findings = {at: facts.ask_about_export(volume, at) for at in (mount.address, *listed)}
    for address, finding in findings.items():
        offer = finding.offer if finding else None
        if offer and offer.leads_to == mount.export:
            return Alias(volume.export, mount.device), False
        if offer and offer.is_referred and mount.address not in listed and address in listed:
            return Alias(volume.export, mount.device, is_referred=True), False
    return None, None in findings.values() or facts.candidates(volume).pending
