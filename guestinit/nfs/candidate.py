"""Puts the two questions to an address that a mount might move to: is it the same running server,
and if not, has it the same data?"""

from collections.abc import Callable
from typing import NamedTuple, Optional

from guestinit.model import Finding, Identity, Mount, Rescue, Verdict
from guestinit.nfs import receipts, remembered
from guestinit.nfs.arrears import Arrears, are_met
from guestinit.nfs.deleted import is_deleted
from guestinit.nfs.dialect import Dialect, GoneError
from guestinit.nfs.export import Export
from guestinit.nfs.instance import Signs
from guestinit.nfs.proof import Cached, Proof, Shown

Evidence = Callable[[], Optional[Identity]]


class Knowledge(NamedTuple):
    """What a server's answers are weighed against. All but the notes are dear to get."""

    notes: Optional[Identity] = None
    evidence: Evidence = lambda: None  # the kernel's
    cached: Optional[Cached] = None
    consult: Evidence = lambda: None  # fresh notes from the mount's own server, if it answers
    rescue: Optional[Rescue] = None  # then any notes may be old, and the kernel's times count too
    memory: Callable[[], Optional[remembered.Memory]] = lambda: None
    arrears: Callable[[], Optional[Arrears]] = lambda: None  # where the kernel counts changes
    shown: Optional[Shown] = None  # for any of the mounts that it is being asked about


def vet(dialect: Dialect, signs: Signs, mount: Mount, known: Knowledge) -> Finding:
    """While the mount's own address answers, another server is compared with that."""
    try:
        finding = _weigh(dialect, signs, mount, known)
    except GoneError as error:  # on version 4.0 it may be known only by its path
        finding = Finding(Verdict.REFUSED, str(error))
    if finding.verdict in (Verdict.DIFFERENT, Verdict.REFUSED):
        return finding._replace(is_dead=is_deleted(dialect, mount, known.notes or known.evidence()))
    if known.rescue and finding.answer == "same-data":
        finding = _objection(dialect, mount, known) or finding
    is_clear = finding.answer in ("same-server", "another-volume")
    if is_clear and finding.verdict is not Verdict.RESTRICTED:
        return finding
    if not (fresh := known.consult()):
        is_late = finding.answer == "same-data" and not known.rescue
        return (_by_arrears(dialect, mount, known) if is_late else None) or finding
    finding = _weigh(dialect, signs, mount, known._replace(notes=fresh))
    if finding.answer != "same-data":
        return finding
    odd = receipts.differing(Export(dialect, mount.export, fresh.root), fresh.receipts)
    later = known.consult() if odd else None
    # What has not changed at the old address in the meantime must be just so at the new.
    if later and odd & receipts.times(later.receipts):
        return Finding(Verdict.BEHIND, f"its files differ from those at {mount.address}")
    return finding


def _by_arrears(dialect: Dialect, mount: Mount, known: Knowledge) -> Optional[Finding]:
    """Where neither the receipts nor a late enough change speak for it, the kernel's times must."""
    # No count tells how far a detached mount's receipts trail.
    if not mount.is_detached and _has_caught_up(dialect, mount, known):
        return None
    objection = _objection(dialect, mount, known)
    return objection._replace(needs_word=True) if objection else None


def _has_caught_up(dialect: Dialect, mount: Mount, known: Knowledge) -> bool:
    arrears = known.arrears()
    if not (arrears and arrears.due() and (kernel := known.evidence())):
        return True
    root = kernel.root or (known.notes.root if known.notes else None)
    return are_met(Export(dialect, mount.export, root), arrears, kernel.witnesses)


def _objection(dialect: Dialect, mount: Mount, known: Knowledge) -> Optional[Finding]:
    if not ((kernel := known.evidence()) and (memory := known.memory())):
        return None
    if mount.is_detached and memory.has_notes:  # no path leads into it, so its open files must do
        memory = memory._replace(recall=lambda *_: {}, has_changed=False)
    return remembered.objection(Export(dialect, mount.export, kernel.root), kernel, memory)


def _weigh(dialect: Dialect, signs: Signs, mount: Mount, known: Knowledge) -> Finding:
    notes, path = known.notes, mount.export
    if notes is None:
        return Proof(dialect, path, known.evidence(), shown=known.shown).judge(cached=known.cached)
    export = Export(dialect, path, notes.root)
    is_same = signs.show(export, notes)
    # The running server has our open files, so the kernel need not be searched for them.
    finding = Proof(dialect, path, notes=notes).judge(is_same) if is_same else None
    if finding and finding.verdict is Verdict.UNPROVEN and not notes.has_files:
        finding = Finding(Verdict.SAME, is_same_server=True)
    if not (finding and finding.verdict is Verdict.SAME):
        proof = Proof(dialect, path, known.evidence(), notes, shown=known.shown)
        finding = proof.judge(is_same, known.cached)
    if finding.verdict is not Verdict.SAME:
        return finding
    if lost := receipts.lost_right(export, notes.receipts, mount.mode):
        return finding._replace(verdict=Verdict.RESTRICTED, detail=lost)
    return finding._replace(instance=notes.instance if is_same else signs.take(export, notes))
