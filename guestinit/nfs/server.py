"""Puts questions to one server, over a connection that stays open while it is watched."""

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
    Security,
    Threat,
    Verdict,
    Witness,
)
from guestinit.nfs import portmapper, security, sight
from guestinit.nfs.candidate import Knowledge, vet
from guestinit.nfs.dialect import DeniedError, Dialect, GoneError, NotReadyError, ReferredError
from guestinit.nfs.export import Export
from guestinit.nfs.instance import Signs
from guestinit.nfs.proof import Proof
from guestinit.nfs.receipts import Effort
from guestinit.nfs.rpc import (
    Caller,
    ClosedError,
    Connection,
    CredentialsError,
    RefusedError,
    RejectedError,
    ResetError,
    SilentError,
    UnavailableError,
    WrongSecurityError,
)
from guestinit.nfs.v3 import Version3
from guestinit.nfs.v4 import Version4
from guestinit.nfs.watch import Watch
from guestinit.nfs.xdr import MalformedError

_DIALECTS: dict[int, Callable[[Caller], Dialect]] = {3: Version3, 4: Version4}
_LONGEST_WAIT = 4  # seconds for an acknowledgement, however long the path

round_trips: dict[str, float] = {}  # the last to each address, for whoever connects to it next


class Server:
    """Used by one thread at a time."""

    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.port = port
        self.has_answered = False  # whether silence on the last question was about its export alone
        self.connections = 0  # made so far
        # A client id is tied to its credentials, and must serve mounts of every flavour.
        self.signs = Signs(lambda: self._speaking(4, self._security._replace(flavour="sys")))
        self._timeout = 0.0
        self._security = Security()  # of the question at hand
        self._open: dict[Optional[Security], Connection] = {}  # one more for each kind of TLS
        self._connection: Optional[Connection] = None  # the last that was used
        self._watch = Watch(self.signs)
        self._offers: set[tuple[int, Optional[int]]] = set()  # versions, as seen on the connection
        self._threat = Threat.ASLEEP

    def answer(self, question: Question, known: Knowledge, timeout: float) -> Finding:
        self._prepare(question, timeout)
        reused, started, self.has_answered = self._connection is not None, time.monotonic(), False
        try:
            if question.mount is None:
                return self._examine_export(question, known.notes)
            try:
                return self._examine_mount(question, question.mount, known)
            except RejectedError as error:
                # The mount's own server may go on honouring what the kernel set up earlier.
                is_own = question.is_current and self._is_same_server(question, known.notes)
                raise (CredentialsError if is_own else RefusedError)(str(error)) from None
        except NotReadyError as error:
            # A server in its grace period is alive, and no reason to look for another.
            self.has_answered = True
            return Finding(Verdict.UNPROVEN if question.is_current else Verdict.SILENT, str(error))
        except (CredentialsError, WrongSecurityError) as error:
            detail = security.lack(question.security) or str(error)
            return Finding(Verdict.UNPROVEN, detail, needs_credentials=True)
        except (RefusedError, UnavailableError) as error:
            lacks_version = isinstance(error, UnavailableError)
            return Finding(Verdict.REFUSED, str(error), lacks_version=lacks_version)
        except (SilentError, MalformedError) as error:
            if isinstance(error, ResetError):
                self._threat = Threat.NONE
            # A reset comes at once, and says only that the server dropped an old connection.
            if reused and time.monotonic() - started < self._timeout / 2:
                return self.answer(question, known, self._timeout)
            return Finding(Verdict.SILENT, str(error), threat=self._threat)
        except GuestinitError as error:
            return Finding(Verdict.REFUSED, f"it cannot be checked: {error}", is_checked=False)

    def take_receipts(
        self, question: Question, known: Knowledge, effort: Optional[Effort], timeout: float
    ) -> Optional[Identity]:
        assert question.mount
        self._prepare(question, timeout)
        with self._speaking(question.mount.version) as dialect:
            return self._watch.take_receipts(dialect, question, known, effort)

    def keep_only(self, questions: Container[Question]) -> None:
        self._watch.keep_only(questions)

    def fileno(self) -> Optional[int]:
        return self._connection.fileno() if self._connection else None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
        self._connection, self._watch, self._offers = None, Watch(self.signs), set()
        self.signs.doubt()

    def _prepare(self, question: Question, timeout: float) -> None:
        """A long path gets more time."""
        self._timeout = max(timeout, min(3 * round_trips.get(self.address, 0), _LONGEST_WAIT))
        self._security = question.security

    def _connect(self, version: int, terms: Security) -> Connection:
        kind = terms._replace(flavour="") if terms.transport else None
        if kind not in self._open:
            self._open[kind] = connection = Connection(self.address, self.port, self._timeout)
            try:
                security.encrypt(connection, version, terms)
            except GuestinitError:
                self._open.pop(kind).close()
                raise
            self.connections += 1
            self._threat = Threat.ASLEEP
            self.signs.doubt()
        self._connection = self._open[kind]
        self._connection.timeout = self._timeout
        return self._connection

    @contextmanager
    def _speaking(self, version: int, terms: Optional[Security] = None) -> Iterator[Dialect]:
        if version not in _DIALECTS:
            raise UnavailableError(f"NFS version {version} is not supported")
        connection = self._connect(version, terms := terms or self._security)
        dialect = _DIALECTS[version](security.authenticate(connection, terms))
        try:
            yield dialect
        except (SilentError, MalformedError):
            self.close()
            raise
        finally:
            round_trips[self.address] = connection.round_trip
            dialect.finish()

    def _examine_mount(self, question: Question, mount: Mount, known: Knowledge) -> Finding:
        with self._speaking(mount.version) as dialect:
            if question.is_current:
                finding = self._watch.check(dialect, question, known)
            else:
                self._require_version(dialect, mount)
                finding = vet(dialect, self.signs, mount, known)
            return sight.review(dialect, question, known, finding)

    def _is_same_server(self, question: Question, notes: Optional[Identity]) -> bool:
        """Which needs no credentials."""
        self._security = Security()
        if notes is None:
            return False
        with self._speaking(notes.version) as dialect:
            return self.signs.show(Export(dialect, question.export, notes.root), notes)

    def _require_version(self, dialect: Dialect, mount: Mount) -> None:
        """Before the kernel's evidence, which costs a child process."""
        minor = mount.minor_version if mount.mountpoint else None  # the kernel hides the others'
        if (mount.version, minor) not in self._offers:
            dialect.ping()
            if minor is not None:
                dialect.require_minor_version(minor)
            self._offers.add((mount.version, minor))

    def _examine_export(self, question: Question, remembered: Optional[Identity]) -> Finding:
        """As in mount.nfs, only a plain refusal is a reason to try the next version."""
        if not question.versions:
            return Finding(Verdict.UNPROVEN, offer=Offer(0, is_checked=False))
        try:
            self._connect(question.versions[0], self._security)
        except (CredentialsError, RejectedError) as error:
            return _cannot_tell(error, question.versions[0], None)
        except SilentError as error:
            may_ask = isinstance(error, ClosedError) or question.versions == (3,)
            may_ask &= 3 in question.versions and self.port == NFS_PORT
            if may_ask and portmapper.is_elsewhere(self.address, self.port, self._timeout):
                return _cannot_tell(error, 3, remembered)
            raise
        failures: list[GuestinitError] = []
        for version in question.versions:
            root = None
            try:
                with self._speaking(version) as dialect:
                    dialect.ping()
                    self.has_answered, dialect.mountd_port = True, question.mountd_port
                    root, offer = dialect.open_export(question.export)
                    found = Export(dialect, question.export, Witness(root, 0)).survey()
                    found = found._replace(instance=Instance(self.signs.client()))
                    dialect.require_flavour(root)
                finding = self._compare(offer.leads_to or question.export, found, remembered)
                return finding._replace(offer=offer, identity=found)
            except (UnavailableError, GoneError, DeniedError) as error:
                # It gave us the export, or the kernel may have another principal than ours.
                if root or (isinstance(error, DeniedError) and self._security.is_kerberos):
                    return _cannot_tell(error, version, remembered)
                failures.append(error)
            except GuestinitError as error:
                if self.has_answered or isinstance(error, RefusedError):
                    return _cannot_tell(error, version, remembered)
                raise
        # That a version is missing says less than what went wrong with the other one.
        raise min(failures, key=lambda error: isinstance(error, UnavailableError))

    def _compare(self, path: str, found: Identity, remembered: Optional[Identity]) -> Finding:
        if remembered is None:
            return Finding(Verdict.UNPROVEN)
        with suppress(UnavailableError), self._speaking(remembered.version) as dialect:
            proof = Proof(dialect, path, notes=remembered)
            finding = proof.judge()
            if not (finding.verdict.is_acceptable and found.version == remembered.version):
                return finding
            # The server may still have our volume, and export another at its path.
            ours, its = proof.export.top(), Export(dialect, path, found.root).top()
            if (ours.fsid, ours.fileid) == (its.fsid, its.fileid):
                return finding
        return Finding(Verdict.DIFFERENT, "that path is another volume")


def _cannot_tell(error: GuestinitError, version: int, remembered: Optional[Identity]) -> Finding:
    offer = Offer(version, is_checked=False, is_referred=isinstance(error, ReferredError))
    is_doubtful = remembered and not isinstance(error, (WrongSecurityError, CredentialsError))
    return Finding(Verdict.REFUSED if is_doubtful else Verdict.UNPROVEN, str(error), offer)
