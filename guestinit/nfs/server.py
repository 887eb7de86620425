"""Puts questions to one server, over a connection that stays open while it is watched."""

import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.model import NFS_PORT, Finding, Identity, Mount, Offer, Question, Verdict, Witness
from guestinit.nfs.dialect import DeniedError, Dialect, GoneError, NotReadyError, ReferredError
from guestinit.nfs.proof import Cached, Export, is_of_another_mount, judge
from guestinit.nfs.rpc import (
    ClosedError,
    Connection,
    KerberosError,
    RefusedError,
    SilentError,
    UnavailableError,
)
from guestinit.nfs.v3 import Version3, is_elsewhere
from guestinit.nfs.v4 import Version4
from guestinit.nfs.xdr import MalformedError

Evidence = Callable[[], Optional[Identity]]

_DIALECTS: dict[int, Callable[[Connection], Dialect]] = {3: Version3, 4: Version4}
_TRUST_AFTER = 300  # seconds until an address that the mount is using anyway is taken as it is


def _is_unchanged(dialect: Dialect, remembered: Identity) -> bool:
    with suppress(GoneError):
        root = Export(dialect, "", remembered.root).top()
        return (root.fsid, root.changed) == (remembered.fsid, remembered.changed)
    return False


class Server:
    """Used by one thread at a time."""

    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.port = port
        self.has_answered = False  # whether silence on the last question was about its export alone
        self.connections = 0  # made so far
        self._connection: Optional[Connection] = None
        # A connection that never broke still leads to the server that proved itself on it.
        self._trusted_from: dict[Question, float] = {}
        self._offers: set[tuple[int, Optional[int]]] = set()  # versions, as seen on it

    def answer(
        self,
        question: Question,
        remembered: Optional[Identity],
        evidence: Evidence,
        timeout: float,
        cached: Optional[Cached] = None,
    ) -> Finding:
        reused = self._connection is not None
        started, self.has_answered = time.monotonic(), False
        try:
            if question.mount is None:
                return self._examine_export(question, remembered, timeout)
            with self._speaking(question.mount.version, timeout) as dialect:
                if question.is_current:
                    return self._watch(dialect, question, remembered, evidence)
                self._require_version(dialect, question.mount)
                return judge(dialect, question.export, evidence(), remembered, cached=cached)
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
            # A reset comes at once, and says only that the server dropped an old connection.
            if reused and time.monotonic() - started < timeout / 2:
                return self.answer(question, remembered, evidence, timeout, cached)
            return Finding(Verdict.SILENT, str(error))
        except GuestinitError as error:
            return Finding(Verdict.REFUSED, f"it cannot be checked: {error}", is_checked=False)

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

    def _connect(self, timeout: float) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.address, self.port, timeout)
            self.connections += 1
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

    def _watch(
        self,
        dialect: Dialect,
        question: Question,
        remembered: Optional[Identity],
        evidence: Evidence,
    ) -> Finding:
        """Checks the address that a mount is using, and keeps its identity up to date."""
        now = time.monotonic()
        trusted = self._trusted_from.setdefault(question, now + _TRUST_AFTER) <= now
        if trusted and remembered and remembered.root:
            if _is_unchanged(dialect, remembered):
                return Finding(Verdict.SAME)
            if judge(dialect, question.export, None, remembered).verdict is Verdict.SAME:
                notes = Export(dialect, question.export, remembered.root).survey()
                return Finding(Verdict.SAME, identity=notes)

        dialect.ping()
        kernel = evidence()
        if kernel and remembered and is_of_another_mount(remembered, kernel, moving=False):
            remembered = None
        finding = judge(dialect, question.export, kernel, remembered, moving=False)
        if finding.verdict is Verdict.DIFFERENT:
            self._trusted_from[question] = now + _TRUST_AFTER
            return finding
        # A volume that was empty can never prove itself, and new notes cost it nothing.
        if (
            finding.verdict is Verdict.UNPROVEN
            and remembered
            and remembered.witnesses
            and not trusted
        ):
            return finding
        self._trusted_from[question] = now
        root = next((known.root for known in (kernel, remembered) if known and known.root), None)
        return Finding(Verdict.SAME, identity=Export(dialect, question.export, root).survey())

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
