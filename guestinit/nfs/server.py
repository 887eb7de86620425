"""Puts questions to one server, over a connection that stays open while it is watched."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.identity import judge
from guestinit.model import Finding, Identity, Offer, Question, Verdict, Witness
from guestinit.nfs.dialect import Dialect
from guestinit.nfs.rpc import (
    Connection,
    KerberosError,
    RefusedError,
    SilentError,
    UnavailableError,
)
from guestinit.nfs.v3 import Version3
from guestinit.nfs.v4 import Version4
from guestinit.nfs.xdr import MalformedError

Evidence = Callable[[], Optional[Identity]]

_DIALECTS: dict[int, Callable[[Connection], Dialect]] = {3: Version3, 4: Version4}
_WITNESSES = 4
_PROMPT = 0.01  # seconds
# Every ext4 file system has a lost+found with the same handle.
_NO_PROOF = (b".", b"..", b"lost+found", b".zfs")
_TRUST_AFTER = 300  # seconds until an address that the mount is using anyway is taken as it is


def survey(dialect: Dialect, root: bytes) -> Identity:
    """Notes the root and a few of the files in it."""
    attributes = dialect.attributes(root)
    witnesses: list[Witness] = []
    with suppress(RefusedError):  # root may be squashed, and the directory private
        for name in [name for name in dialect.names(root) if name not in _NO_PROOF][:_WITNESSES]:
            with suppress(RefusedError):
                handle = dialect.lookup(root, name)
                found = dialect.attributes(handle)
                if found.fsid == attributes.fsid:
                    witnesses.append(Witness(handle, found.fileid))
    return Identity(
        dialect.version,
        attributes.fsid,
        Witness(root, attributes.fileid),
        attributes.changed,
        tuple(witnesses),
    )


def _is_unchanged(dialect: Dialect, remembered: Identity) -> bool:
    root = dialect.recognise(remembered.root.handle) if remembered.root else None
    return root is not None and (root.fsid, root.changed) == (remembered.fsid, remembered.changed)


class Server:
    """Used by one thread at a time."""

    def __init__(self, address: str, port: int) -> None:
        self.address = address
        self.port = port
        self.has_answered = False  # whether silence on the last question was about its export alone
        self._connection: Optional[Connection] = None
        # A connection that never broke still leads to the server that proved itself on it.
        self._trusted_from: dict[Question, float] = {}
        self._prompt: set[Question] = set()  # last settled by one quick call

    def answer(
        self,
        question: Question,
        remembered: Optional[Identity],
        evidence: Evidence,
        patience: float,
    ) -> Finding:
        reused = self._connection is not None
        started, self.has_answered = time.monotonic(), False
        try:
            if question.mount is None:
                return self._examine_export(question, remembered, patience)
            with self._speaking(question.mount.version, patience) as dialect:
                if question.is_current:
                    return self._watch(dialect, question, remembered, evidence)
                dialect.ping()  # before the kernel's evidence, which costs a child process
                return judge(evidence(), remembered, dialect.recognise)
        except KerberosError as error:
            # The kernel may have credentials that we lack, so it can still be mounted.
            return Finding(Verdict.UNPROVEN, str(error), Offer(question.versions[0]))
        except (RefusedError, UnavailableError) as error:
            return Finding(Verdict.REFUSED, str(error))
        except (SilentError, MalformedError) as error:
            # A reset comes at once, and says only that the server dropped an old connection.
            if reused and time.monotonic() - started < patience / 2:
                return self.answer(question, remembered, evidence, patience)
            return Finding(Verdict.SILENT, str(error))
        except GuestinitError as error:
            return Finding(Verdict.REFUSED, f"it cannot be checked: {error}")

    def glance(self, question: Question, remembered: Optional[Identity], deadline: float) -> bool:
        """True if one call shows by the deadline that nothing has changed. If not, ask in full."""
        connection = self._connection
        if not (connection and remembered and question in self._prompt):
            return False
        if time.monotonic() + _PROMPT > deadline:
            return False
        with suppress(GuestinitError), connection.until(deadline):
            if _is_unchanged(_DIALECTS[remembered.version](connection), remembered):
                return True
        self._prompt.clear()
        return False

    def fileno(self) -> Optional[int]:
        return self._connection.fileno() if self._connection else None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._trusted_from.clear()
        self._prompt.clear()

    @contextmanager
    def _speaking(self, version: int, patience: float) -> Iterator[Dialect]:
        if version not in _DIALECTS:
            raise UnavailableError(f"NFS version {version} is not supported")
        self._connection = self._connection or Connection(self.address, self.port, patience)
        dialect = _DIALECTS[version](self._connection)
        try:
            yield dialect
        except (SilentError, MalformedError):
            self.close()
            raise
        finally:
            dialect.finish()

    def _watch(
        self,
        dialect: Dialect,
        question: Question,
        remembered: Optional[Identity],
        evidence: Evidence,
    ) -> Finding:
        """Checks the address that a mount is using, and keeps its identity up to date."""
        now = time.monotonic()
        self._prompt.discard(question)
        trusted = self._trusted_from.setdefault(question, now + _TRUST_AFTER) <= now
        if trusted and remembered and remembered.root:
            calls = dialect.connection.calls
            if _is_unchanged(dialect, remembered):
                if dialect.connection.calls == calls + 1 and time.monotonic() - now < _PROMPT:
                    self._prompt.add(question)
                return Finding(Verdict.SAME)
            if judge(None, remembered, dialect.recognise).verdict is Verdict.SAME:
                return Finding(Verdict.SAME, identity=survey(dialect, remembered.root.handle))

        dialect.ping()
        kernel = evidence()
        finding = judge(kernel, remembered, dialect.recognise, moving=False)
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
        roots = [known.root.handle for known in (kernel, remembered) if known and known.root]
        handle = roots[0] if roots else dialect.open_export(question.export)[0]
        return Finding(Verdict.SAME, identity=survey(dialect, handle))

    def _examine_export(
        self, question: Question, remembered: Optional[Identity], patience: float
    ) -> Finding:
        failures: list[GuestinitError] = []
        for version in question.versions:
            # Where no connection can be made, another version will do no better.
            self._connection = self._connection or Connection(self.address, self.port, patience)
            try:
                with self._speaking(version, patience) as dialect:
                    dialect.ping()
                    self.has_answered = True
                    root, offer = dialect.open_export(question.export)
                    found = survey(dialect, root)
                finding = self._compare(found, remembered, patience)
                return finding._replace(offer=offer, identity=found)
            except GuestinitError as error:
                failures.append(error)
        # That a version is missing says less than what went wrong with the other one.
        raise min(failures, key=lambda error: isinstance(error, UnavailableError))

    def _compare(self, found: Identity, remembered: Optional[Identity], patience: float) -> Finding:
        if remembered is None:
            return Finding(Verdict.UNPROVEN)
        another = Finding(Verdict.DIFFERENT, "that path is another volume")
        is_comparable = found.version == remembered.version
        if is_comparable and (found.fsid, found.root) != (remembered.fsid, remembered.root):
            return another
        try:
            with self._speaking(remembered.version, patience) as dialect:
                return judge(None, remembered, dialect.recognise)
        except UnavailableError:
            return another
