"""Puts questions to one server, over a connection that stays open while it is watched."""

import math
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Callable, NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import (
    NFS_PORT,
    ClientId,
    Finding,
    Identity,
    Instance,
    Mount,
    Offer,
    Question,
    Threat,
    Verdict,
    Witness,
)
from guestinit.nfs import instance, receipts
from guestinit.nfs.dialect import DeniedError, Dialect, GoneError, NotReadyError, ReferredError
from guestinit.nfs.export import Export
from guestinit.nfs.proof import Cached, is_of_another_mount, judge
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

Evidence = Callable[[], Optional[Identity]]

_DIALECTS: dict[int, Callable[[Connection], Dialect]] = {3: Version3, 4: Version4}
_TRUST_AFTER = 300  # seconds until an address that the mount is using anyway is taken as it is


class Knowledge(NamedTuple):
    """What a server's answers are weighed against. All but the notes are dear to get."""

    notes: Optional[Identity] = None
    evidence: Evidence = lambda: None  # the kernel's
    cached: Optional[Cached] = None
    consult: Evidence = lambda: None  # fresh notes from the mount's own server, if it answers


def _is_unchanged(dialect: Dialect, remembered: Identity) -> bool:
    with suppress(GoneError):
        root = Export(dialect, "", remembered.root).top()
        return (root.fsid, root.changed) == (remembered.fsid, remembered.changed)
    return False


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
        self.registers_at = 0.0  # when a new client id is due
        self._connection: Optional[Connection] = None
        # A connection that never broke still leads to the server that proved itself on it.
        self._trusted_from: dict[Question, float] = {}
        self._offers: set[tuple[int, Optional[int]]] = set()  # versions, as seen on it
        self._client: Optional[ClientId] = None  # the latest that was set up here
        self._clients: dict[ClientId, bool] = {}  # whether it knows each, as asked on it
        self._threat = Threat.ASLEEP

    def answer(self, question: Question, known: Knowledge, timeout: float) -> Finding:
        reused = self._connection is not None
        started, self.has_answered = time.monotonic(), False
        try:
            if question.mount is None:
                return self._examine_export(question, known.notes, timeout)
            with self._speaking(question.mount.version, timeout) as dialect:
                if question.is_current:
                    return self._watch(dialect, question, known)
                return self._vet(dialect, question.mount, known)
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
        with self._speaking(mount.version, timeout) as dialect:
            is_trusted = self._trusted_from.get(question, math.inf) <= time.monotonic()
            if not is_trusted or (effort and effort.is_afresh):
                notes = _amended(notes, self._watch(dialect, question, known))
            if notes is None:
                return None
            files, verifier = notes.receipts, notes.instance.verifier
            if effort:
                export = Export(dialect, question.export, notes.root)
                kernel = known.evidence() if effort.in_open_files else None
                files = receipts.renew(export, files, effort, kernel.witnesses if kernel else ())
                has_new_file = any(not (f.is_folder or f in notes.receipts) for f in files)
                if mount.mode == "rw" and (has_new_file or not verifier):
                    files, verifier = receipts.commit(export, files)
            running = Instance(self._register(dialect), verifier)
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
        self._clients.clear()
        self.registers_at = 0

    def _connect(self, timeout: float) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.address, self.port, timeout)
            self.connections += 1
            self._threat = Threat.ASLEEP
        self._connection.timeout = timeout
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
            dialect.finish()

    def _require_version(self, dialect: Dialect, mount: Mount) -> None:
        """Before the kernel's evidence, which costs a child process."""
        minor = mount.minor_version if mount.mountpoint else None  # the kernel hides the others'
        if (mount.version, minor) not in self._offers:
            dialect.ping()
            if minor is not None:
                dialect.require_minor_version(minor)
            self._offers.add((mount.version, minor))

    def _vet(self, dialect: Dialect, mount: Mount, known: Knowledge) -> Finding:
        """Checks an address that a mount might move to. While its own answers, compares the two."""
        self._require_version(dialect, mount)
        finding = self._weigh(dialect, mount, known)
        is_clear = finding.verdict is Verdict.SAME and finding.is_same_server
        if is_clear or finding.verdict is Verdict.DIFFERENT or not (fresh := known.consult()):
            return finding
        finding = self._weigh(dialect, mount, known._replace(notes=fresh))
        if finding.verdict is Verdict.SAME and not finding.is_same_server:
            odd = receipts.differing(Export(dialect, mount.export, fresh.root), fresh.receipts)
            # What has not changed there in the meantime must be just so here.
            if (
                odd
                and (later := known.consult())
                and not odd.isdisjoint(receipts.times(later.receipts))
            ):
                return Finding(Verdict.BEHIND, f"its files differ from those at {mount.address}")
        return finding

    def _weigh(self, dialect: Dialect, mount: Mount, known: Knowledge) -> Finding:
        """First: is it the server that we were talking to? Then no open file need be sought."""
        notes, path = known.notes, mount.export
        is_same = self._is_same_server(dialect, path, notes)
        finding = judge(dialect, path, None, notes, is_same_server=True) if is_same else None
        if not (finding and finding.verdict is Verdict.SAME):
            finding = judge(dialect, path, known.evidence(), notes, True, known.cached, is_same)
        if notes is None:
            return finding
        if is_same and finding.verdict is Verdict.UNPROVEN and not notes.witnesses:
            finding = Finding(Verdict.SAME, is_same_server=True)
        if finding.verdict is not Verdict.SAME:
            return finding
        export = Export(dialect, path, notes.root)
        if lost := receipts.lost_right(export, notes.receipts, mount.mode):
            return finding._replace(verdict=Verdict.RESTRICTED, detail=lost)
        return finding._replace(
            instance=notes.instance if is_same else self._identify(export, notes)
        )

    def _watch(self, dialect: Dialect, question: Question, known: Knowledge) -> Finding:
        """Checks the address that a mount is using, and keeps its identity up to date."""
        now, path, notes = time.monotonic(), question.export, known.notes
        trusted = self._trusted_from.setdefault(question, now + _TRUST_AFTER) <= now
        is_same = trusted or self._is_same_server(dialect, path, notes)
        if is_same and notes and notes.root:
            is_unchanged = _is_unchanged(dialect, notes)
            if (
                is_unchanged
                or judge(dialect, path, None, notes, is_same_server=True).verdict is Verdict.SAME
            ):
                self._trusted_from[question] = now
                fresh = None if is_unchanged else Export(dialect, path, notes.root).survey()
                return Finding(Verdict.SAME, identity=fresh, is_same_server=True)

        dialect.ping()
        kernel = known.evidence()
        if kernel and notes and is_of_another_mount(notes, kernel, moving=False):
            notes = None
        finding = judge(dialect, path, kernel, notes, moving=False, is_same_server=is_same)
        if not finding.verdict.is_acceptable:
            self._trusted_from[question] = now + _TRUST_AFTER
            return finding
        # A volume that was empty can never prove itself, and new notes cost it nothing.
        if finding.verdict is Verdict.UNPROVEN and notes and notes.witnesses and not trusted:
            return finding
        root = next((each.root for each in (kernel, notes) if each and each.root), None)
        export = Export(dialect, path, root)
        fresh, running = export.survey(), self._identify(export, notes)
        self._trusted_from[question] = now
        return Finding(Verdict.SAME, identity=fresh, is_same_server=True, instance=running)

    def _is_same_server(self, dialect: Dialect, path: str, notes: Optional[Identity]) -> bool:
        if not (notes and notes.root):
            return False
        knows, export = partial(self._knows, dialect), Export(dialect, path, notes.root)
        return instance.is_running(notes.instance, knows, export, notes.receipts)

    def _identify(self, export: Export, notes: Optional[Identity]) -> Instance:
        """Before the mount writes here. After that, a clock that was set back looks like a copy."""
        client = self._register(export.dialect)
        return Instance(
            client, receipts.commit(export, notes.receipts)[1] if notes and not client else b""
        )

    def _register(self, dialect: Dialect) -> Optional[ClientId]:
        now, client = time.monotonic(), self._client
        if now >= self.registers_at:
            if not (client and now < instance.renewal(client) and self._knows(dialect, client)):
                with self._speaking(4, dialect.connection.timeout) as version4:
                    self._client = client = instance.register(version4)
                self._clients = {client: True} if client else {}
            self.registers_at = instance.renewal(client) if client else now + _TRUST_AFTER
        return client

    def _knows(self, dialect: Dialect, client: ClientId) -> bool:
        if client not in self._clients:
            with self._speaking(4, dialect.connection.timeout) as version4:
                self._clients[client] = version4.knows(client)
        return self._clients[client]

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
