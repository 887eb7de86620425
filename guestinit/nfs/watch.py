"""Checks the address that a mount is using, and keeps the notes on its volume up to date."""

import math
import time
from collections.abc import Container
from contextlib import suppress
from enum import Enum, auto
from typing import Optional

from guestinit.model import Finding, Identity, Instance, Question, Receipt, Verdict
from guestinit.nfs import receipts
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.dialect import Dialect, GoneError
from guestinit.nfs.export import Export
from guestinit.nfs.instance import Signs, has_signs
from guestinit.nfs.proof import Proof
from guestinit.nfs.receipts import Effort
from guestinit.nfs.rpc import RefusedError, UnavailableError
from guestinit.nfs.v3 import Version3

_SAME_SERVER = Finding(Verdict.SAME, is_same_server=True)
_TRUST_AFTER = 300  # seconds until an address that the mount is using anyway is taken as it is


class _Standing(Enum):
    """A server's, before it is asked about a volume."""

    NEW = auto()  # on this connection
    DOUBTED = auto()  # it has yet to prove itself here
    RECOGNISED = auto()  # it gives the signs of the one that we were talking to
    TRUSTED = auto()


_KNOWN = (_Standing.RECOGNISED, _Standing.TRUSTED)


class Watch:
    """One connection's. Until that breaks, it leads to the server that proved itself on it."""

    def __init__(self, signs: Signs) -> None:
        self._signs = signs
        self._trusted_from: dict[Question, float] = {}
        self._calls_back: Optional[bool] = None  # for a delegated file's times

    def keep_only(self, questions: Container[Question]) -> None:
        self._trusted_from = {q: at for q, at in self._trusted_from.items() if q in questions}

    def check(self, dialect: Dialect, question: Question, known: Knowledge) -> Finding:
        now, notes = time.monotonic(), known.notes
        export = Export(dialect, question.export, notes.root if notes else None)
        standing = _Standing.DOUBTED if question in self._trusted_from else _Standing.NEW
        if self._trusted_from.setdefault(question, now + _TRUST_AFTER) <= now:
            standing = _Standing.TRUSTED
        elif notes and self._signs.show(export, notes):
            standing = _Standing.RECOGNISED
        finding = _by_notes(export, notes, standing) if notes else None
        finding = finding or self._by_all_evidence(export, known, standing)
        is_unknown = finding.verdict is Verdict.UNPROVEN and standing not in _KNOWN
        if is_unknown and question.mount and question.mount.is_relayed:
            finding = finding._replace(verdict=Verdict.REFUSED)  # the relay passes it nothing
        if finding.verdict is Verdict.SAME:
            self._trusted_from[question] = now
        elif not finding.verdict.is_acceptable:
            self._trusted_from[question] = now + _TRUST_AFTER
        return finding

    def take_receipts(
        self, dialect: Dialect, question: Question, known: Knowledge, effort: Optional[Effort]
    ) -> Optional[Identity]:
        """The notes with new receipts or, with no `effort`, only a current client id. None from a
        server that has not proved itself on this connection."""
        assert question.mount
        notes = known.notes
        is_trusted = self._trusted_from.get(question, math.inf) <= time.monotonic()
        if notes and not is_trusted:
            if not self._recognises(dialect, question, notes):
                return None
            self._trusted_from[question] = time.monotonic()
        elif not is_trusted or (effort and effort.is_afresh):
            notes = self._fresh_notes(dialect, question, known)
        if notes is None:
            return None
        files, verifier = notes.receipts, notes.instance.verifier
        if effort:
            export = Export(dialect, question.export, notes.root)
            if question.mount.minor_version and self._would_call_back(dialect):
                export, files, effort = _without_callbacks(export, notes, effort)
            kernel = known.evidence() if effort.in_open_files else None
            files = receipts.renew(export, files, effort, kernel.witnesses if kernel else ())
            has_new_file = any(not (f.is_folder or f in notes.receipts) for f in files)
            if effort.commits and (has_new_file or not verifier):
                files, verifier = receipts.commit(export, files)
        running = Instance(self._signs.client(notes.instance.client), verifier)
        return notes._replace(receipts=files, instance=running)

    def _by_all_evidence(self, export: Export, known: Knowledge, standing: _Standing) -> Finding:
        export.dialect.ping()
        # The kernel's evidence can take longer to gather than a reset keeps the fence closed.
        if standing is _Standing.NEW and known.notes and known.notes.receipts:
            finding = Proof(export.dialect, export.path, None, known.notes, moving=False).judge()
            if finding.verdict is Verdict.BEHIND:
                return finding
        proof = Proof(export.dialect, export.path, known.evidence(), known.notes, moving=False)
        finding = proof.judge(is_same_server=standing in _KNOWN)
        # A volume that was empty can never prove itself, and new notes cost it nothing.
        needs_proof = proof.notes and proof.notes.has_files and standing is not _Standing.TRUSTED
        if finding.verdict is Verdict.SAME or (finding.verdict.is_acceptable and not needs_proof):
            fresh, running = proof.export.survey(), self._signs.take(proof.export, proof.notes)
            return _SAME_SERVER._replace(identity=fresh, instance=running)
        return finding

    def _recognises(self, dialect: Dialect, question: Question, notes: Identity) -> bool:
        """Whether a volume's server may be another one is for its probe to say."""
        proof = Proof(dialect, question.export, notes=notes, moving=False)
        is_same = self._signs.show(proof.export, notes)
        if question.name and has_signs(notes.instance):
            return is_same
        return proof.judge(is_same).verdict is Verdict.SAME

    def _fresh_notes(
        self, dialect: Dialect, question: Question, known: Knowledge
    ) -> Optional[Identity]:
        if known.notes is None:  # somebody else's mount, which only the kernel can vouch for
            proof = Proof(dialect, question.export, known.evidence(), moving=False)
            if proof.judge().verdict is not Verdict.SAME:
                return None
        finding = self.check(dialect, question, known)
        before, latest = known.notes or finding.identity, finding.identity or known.notes
        if not (before and latest and finding.verdict is Verdict.SAME):
            return None
        running = finding.instance or before.instance
        return latest._replace(receipts=before.receipts, instance=running)

    def _would_call_back(self, dialect: Dialect) -> bool:
        if self._calls_back is None:
            self._calls_back = dialect.calls_back_for_times()
        return self._calls_back


def _by_notes(export: Export, notes: Identity, standing: _Standing) -> Optional[Finding]:
    """They are enough for a server that we know, unless it has lost the volume."""
    if standing not in _KNOWN:
        return None
    same = _SAME_SERVER._replace(instance=None if standing is _Standing.TRUSTED else notes.instance)
    with suppress(GoneError):
        if (export.top().fsid, export.top().changed) == (notes.fsid, notes.changed):
            return same
    finding = Proof(export.dialect, export.path, notes=notes).judge(is_same_server=True)
    return same._replace(identity=export.survey()) if finding.verdict is Verdict.SAME else None


def _without_callbacks(
    export: Export, notes: Identity, effort: Effort
) -> tuple[Export, tuple[Receipt, ...], Effort]:
    """A callback that a move makes fail costs the guest its delegation, and the locks under it.
    Version 3 makes none, and Linux's handles serve for both. Else only folders are asked."""
    older = Export(Version3(export.dialect.connection), export.path, notes.root)
    with suppress(RefusedError, UnavailableError):
        if notes.root and older.top().fileid == notes.root.fileid:
            return older, notes.receipts, effort
    folders = tuple(each for each in notes.receipts if each.is_folder)
    return export, folders, Effort(is_afresh=effort.is_afresh)
