"""Puts questions to one server, over a connection that stays open while it is watched."""

import math
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.model import (
    NFS_PORT,
    Finding,
    Identity,
    Instance,
    Mount,
    Offer,
    Question,
    Receipt,
    Threat,
    Verdict,
    Witness,
)
from guestinit.nfs import receipts
from guestinit.nfs.candidate import Knowledge, vet
from guestinit.nfs.dialect import DeniedError, Dialect, GoneError, NotReadyError, ReferredError
from guestinit.nfs.export import Export
from guestinit.nfs.instance import Signs, has_signs
from guestinit.nfs.proof import is_of_another_mount, judge
from guestinit.nfs.receipts import Effort
from guestinit.nfs.rpc import (
    ClosedError,
    Connection,
    KerberosError,
    RefusedError,
    ResetError,
    SilentError,
    UnavailableError,
)
from guestinit.nfs.v3 import Version3, is_elsewhere
from guestinit.nfs.v4 import Version4
from guestinit.nfs.xdr import MalformedError

_DIALECTS: dict[int, Callable[[Connection], Dialect]] = {3: Version3, 4: Version4}
_SAME_SERVER = Finding(Verdict.SAME, is_same_server=True)
_TRUST_AFTER = 300  # seconds until an address that the mount is using anyway is taken as it is
_LONGEST_WAIT = 4  # seconds for an acknowledgement, however long the path

_round_trips: dict[str, float] = {}  # the last to each address, for whoever connects to it next


def _is_unchanged(export: Export, notes: Identity) -> bool:
    with suppress(GoneError):
        return (export.top().fsid, export.top().changed) == (notes.fsid, notes.changed)
    return False


def _is_ours(export: Export, notes: Identity) -> bool:
    finding = judge(export.dialect, export.path, None, notes, is_same_server=True)
    return finding.verdict is Verdict.SAME


def _amended(notes: Optional[Identity], finding: Finding) -> Optional[Identity]:
    latest = finding.identity or notes
    if finding.verdict is not Verdict.SAME or latest is None:
        return None
    before = notes or latest
    return latest._replace(receipts=before.receipts, instance=finding.instance or before.instance)


class Server:
    """Used by one thread at a time."""

    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.port = port
        self.has_answered = False  # whether silence on the last question was about its export alone
        self.connections = 0  # made so far
        self.signs = Signs(lambda: self._speaking(4, self._timeout))
        self._timeout = 0.0
        self._connection: Optional[Connection] = None
        # A connection that never broke still leads to the server that proved itself on it.
        self._trusted_from: dict[Question, float] = {}
        self._offers: set[tuple[int, Optional[int]]] = set()  # versions, as seen on it
        self._threat = Threat.ASLEEP
        self._is_calling_back: Optional[bool] = None  # for a delegated file's times

    def answer(self, question: Question, known: Knowledge, timeout: float) -> Finding:
        reused, timeout = self._connection is not None, self._allow_for_the_path(timeout)
        started, self.has_answered = time.monotonic(), False
        try:
            if question.mount is None:
                return self._examine_export(question, known.notes, timeout)
            with self._speaking(question.mount.version, timeout) as dialect:
                if question.is_current:
                    return self._watch(dialect, question, known)
                self._require_version(dialect, question.mount)
                return vet(dialect, self.signs, question.mount, known)
        except NotReadyError as error:
            # A server in its grace period is alive, and no reason to look for another.
            self.has_answered = True
            return Finding(Verdict.UNPROVEN if question.is_current else Verdict.SILENT, str(error))
        except KerberosError as error:
            # The kernel has credentials that we lack.
            return Finding(Verdict.UNPROVEN, str(error), needs_credentials=True)
        except (RefusedError, UnavailableError) as error:
            lacks_version = isinstance(error, UnavailableError)
            return Finding(Verdict.REFUSED, str(error), lacks_version=lacks_version)
        except (SilentError, MalformedError) as error:
            if isinstance(error, ResetError):
                self._threat = Threat.NONE
            # A reset comes at once, and says only that the server dropped an old connection.
            if reused and time.monotonic() - started < timeout / 2:
                return self.answer(question, known, timeout)
            return Finding(Verdict.SILENT, str(error), threat=self._threat)
        except GuestinitError as error:
            return Finding(Verdict.REFUSED, f"it cannot be checked: {error}", is_checked=False)

    def take_receipts(
        self, question: Question, known: Knowledge, effort: Optional[Effort], timeout: float
    ) -> Optional[Identity]:
        """The notes on a mount at its own address, with new receipts or, with no `effort`, only a
        current client id. None from a server that has not proved itself on this connection."""
        mount, notes = question.mount, known.notes
        assert mount
        with self._speaking(mount.version, self._allow_for_the_path(timeout)) as dialect:
            is_trusted = self._trusted_from.get(question, math.inf) <= time.monotonic()
            if not is_trusted or (effort and effort.is_afresh):
                notes = _amended(notes, self._admit(dialect, question, known, is_trusted))
            if notes is None:
                return None
            files, verifier = notes.receipts, notes.instance.verifier
            if effort:
                export = Export(dialect, question.export, notes.root)
                if mount.minor_version and self._calls_back(dialect):
                    export, files, effort = self._without_callbacks(export, notes, effort)
                kernel = known.evidence() if effort.in_open_files else None
                files = receipts.renew(export, files, effort, kernel.witnesses if kernel else ())
                has_new_file = any(not (f.is_folder or f in notes.receipts) for f in files)
                if effort.commits and (has_new_file or not verifier):
                    files, verifier = receipts.commit(export, files)
            running = Instance(self.signs.client(notes.instance.client), verifier)
            return notes._replace(receipts=files, instance=running)

    def keep_only(self, questions: Container[Question]) -> None:
        self._trusted_from = {q: at for q, at in self._trusted_from.items() if q in questions}

    def fileno(self) -> Optional[int]:
        return self._connection.fileno() if self._connection else None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._trusted_from.clear()
        self._offers.clear()
        self.signs.doubt()
        self._is_calling_back = None

    def _allow_for_the_path(self, timeout: float) -> float:
        return max(timeout, min(3 * _round_trips.get(self.address, 0), _LONGEST_WAIT))

    def _connect(self, timeout: float) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.address, self.port, timeout)
            self.connections += 1
            self._threat = Threat.ASLEEP
        self._connection.timeout = self._timeout = timeout
        return self._connection

    @contextmanager
    def _speaking(self, version: int, timeout: float) -> Iterator[Dialect]:
        if version not in _DIALECTS:
            raise UnavailableError(f"NFS version {version} is not supported")
        dialect = _DIALECTS[version](self._connect(timeout))
        try:
            yield dialect
        except (SilentError, MalformedError):
            self.close()
            raise
        finally:
            _round_trips[self.address] = dialect.connection.round_trip
            dialect.finish()

    def _require_version(self, dialect: Dialect, mount: Mount) -> None:
        """Before the kernel's evidence, which costs a child process."""
        minor = mount.minor_version if mount.mountpoint else None  # the kernel hides the others'
        if (mount.version, minor) not in self._offers:
            dialect.ping()
            if minor is not None:
                dialect.require_minor_version(minor)
            self._offers.add((mount.version, minor))

    def _calls_back(self, dialect: Dialect) -> bool:
        if self._is_calling_back is None:
            self._is_calling_back = dialect.calls_back_for_times()
        return self._is_calling_back

    def _without_callbacks(
        self, export: Export, notes: Identity, effort: Effort
    ) -> tuple[Export, tuple[Receipt, ...], Effort]:
        """A callback that a move makes fail costs the guest its delegation, and the locks under it.
        Version 3 makes none, and Linux's handles serve for both. Else only folders are asked."""
        older = Export(Version3(export.dialect.connection), export.path, notes.root)
        with suppress(RefusedError, UnavailableError):
            if notes.root and older.top().fileid == notes.root.fileid:
                return older, notes.receipts, effort
        folders = tuple(each for each in notes.receipts if each.is_folder)
        return export, folders, Effort(is_afresh=effort.is_afresh)

    def _admit(
        self, dialect: Dialect, question: Question, known: Knowledge, is_trusted: bool
    ) -> Finding:
        """For receipts. Whether a volume's server may be another one is for its probe to say."""
        notes, path = known.notes, question.export
        if notes is None:  # somebody else's mount, which only the kernel can vouch for
            finding = judge(dialect, path, known.evidence(), None, moving=False)
            is_proven = finding.verdict is Verdict.SAME
            return self._watch(dialect, question, known) if is_proven else finding
        if is_trusted:
            return self._watch(dialect, question, known)
        if not (question.name and has_signs(notes.instance)):
            is_same = self.signs.show(Export(dialect, path, notes.root), notes)
            finding = judge(dialect, path, None, notes, False, is_same_server=is_same)
        elif self.signs.show(Export(dialect, path, notes.root), notes):
            finding = _SAME_SERVER
        else:
            finding = Finding(Verdict.UNPROVEN)
        if finding.verdict is Verdict.SAME:
            self._trusted_from[question] = time.monotonic()
        return finding

    def _watch(self, dialect: Dialect, question: Question, known: Knowledge) -> Finding:
        """Checks the address that a mount is using, and keeps its identity up to date."""
        now, path, notes = time.monotonic(), question.export, known.notes
        is_first = question not in self._trusted_from
        trusted = self._trusted_from.setdefault(question, now + _TRUST_AFTER) <= now
        export = Export(dialect, path, notes.root if notes else None)
        is_same = trusted or bool(notes and self.signs.show(export, notes))
        same = _SAME_SERVER._replace(instance=notes.instance if notes and not trusted else None)
        if is_same and notes and _is_unchanged(export, notes):
            self._trusted_from[question] = now
            return same
        if is_same and notes and _is_ours(export, notes):
            self._trusted_from[question] = now
            return same._replace(identity=export.survey())

        dialect.ping()
        # The kernel's evidence can take longer to gather than a reset keeps the fence closed.
        if is_first and notes and notes.receipts and not is_same:
            finding = judge(dialect, path, None, notes, moving=False)
            if finding.verdict is Verdict.BEHIND:
                return finding
        kernel = known.evidence()
        if kernel and notes and is_of_another_mount(notes, kernel, moving=False):
            notes = None
        finding = judge(dialect, path, kernel, notes, moving=False, is_same_server=is_same)
        if not finding.verdict.is_acceptable:
            self._trusted_from[question] = now + _TRUST_AFTER
            return finding
        # A volume that was empty can never prove itself, and new notes cost it nothing.
        if finding.verdict is Verdict.UNPROVEN and notes and notes.has_files and not trusted:
            return finding
        root = next((each.root for each in (kernel, notes) if each and each.root), None)
        export = Export(dialect, path, root)
        fresh, running = export.survey(), self.signs.take(export, notes)
        self._trusted_from[question] = now
        return _SAME_SERVER._replace(identity=fresh, instance=running)

    def _examine_export(
        self, question: Question, remembered: Optional[Identity], timeout: float
    ) -> Finding:
        """As in mount.nfs, only a plain refusal is a reason to try the next version."""
        if not question.versions:
            return Finding(Verdict.UNPROVEN, offer=Offer(0, is_checked=False))

        def cannot_tell(error: GuestinitError, version: int) -> Finding:
            offer = Offer(version, is_checked=False, is_referred=isinstance(error, ReferredError))
            is_doubtful = remembered and not isinstance(error, KerberosError)
            return Finding(Verdict.REFUSED if is_doubtful else Verdict.UNPROVEN, str(error), offer)

        failures: list[GuestinitError] = []
        for version in question.versions:
            try:
                self._connect(timeout)
            except SilentError as error:
                may_ask = isinstance(error, ClosedError) or question.versions == (3,)
                if may_ask and 3 in question.versions and self._is_elsewhere(timeout):
                    return cannot_tell(error, 3)
                raise
            root = None
            try:
                with self._speaking(version, timeout) as dialect:
                    dialect.ping()
                    self.has_answered, dialect.mountd_port = True, question.mountd_port
                    root, offer = dialect.open_export(question.export)
                    found = Export(dialect, question.export, Witness(root, 0)).survey()
                    found = found._replace(instance=Instance(self.signs.client()))
                path = offer.leads_to or question.export
                finding = self._compare(path, found, remembered, timeout)
                return finding._replace(offer=offer, identity=found)
            except (UnavailableError, GoneError, DeniedError) as error:
                if root:  # it gave us the export, and may want other credentials for the rest
                    return cannot_tell(error, version)
                failures.append(error)
            except GuestinitError as error:
                if self.has_answered or isinstance(error, RefusedError):
                    return cannot_tell(error, version)
                raise
        # That a version is missing says less than what went wrong with the other one.
        raise min(failures, key=lambda error: isinstance(error, UnavailableError))

    def _is_elsewhere(self, timeout: float) -> bool:
        return self.port == NFS_PORT and is_elsewhere(self.address, self.port, timeout)

    def _compare(
        self, path: str, found: Identity, remembered: Optional[Identity], timeout: float
    ) -> Finding:
        if remembered is None:
            return Finding(Verdict.UNPROVEN)
        another = Finding(Verdict.DIFFERENT, "that path is another volume")
        try:
            with self._speaking(remembered.version, timeout) as dialect:
                finding = judge(dialect, path, None, remembered)
                # The server may still have our volume, and export another at its path.
                if finding.verdict.is_acceptable and found.version == remembered.version:
                    ours, its = (
                        Export(dialect, path, each.root).top() for each in (remembered, found)
                    )
                    return (
                        finding if (ours.fsid, ours.fileid) == (its.fsid, its.fileid) else another
                    )
                return finding
        except UnavailableError:
            return another
