"""The few things that we ask of a server, whatever its NFS version."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, ClientId, Offer, User
from guestinit.nfs.rpc import Caller, RefusedError, WrongSecurityError

NFS_PROGRAM, NULL = 100003, 0
FILE, FOLDER, SYMLINK = 1, 2, 5
EVERY_RIGHT = 0x3F  # of ACCESS
_WRITABLE_EXPORT = 1 << 16  # our own
WRITING_RIGHTS = 0x1C | _WRITABLE_EXPORT  # with MODIFY, EXTEND and DELETE
FIRST_PAGE = bytes(16)  # a cookie and its verifier

# Both versions, and the MOUNT protocol, number their errors alike.
_GONE = (2, 70, 10001, 10014)  # NOENT, STALE, BADHANDLE, FHEXPIRED
_BUSY = (10008, 10013)  # DELAY, GRACE
_DENIED = (1, 13)
_READ_ONLY, _WRONGSEC, _MOVED = 30, 10016, 10019


class Attributes(NamedTuple):
    fsid: tuple[int, int]
    fileid: int
    # In nanoseconds, and only if they were asked for.
    changed: int = 0
    accessed: int = 0
    kind: int = FILE
    terms: bytes = b""  # its mode and ownership, as the server spells them


class Listing(NamedTuple):
    """One page of a directory."""

    entries: Mapping[bytes, Attributes]  # with their times
    more: bytes = b""  # where the next page begins, if there is one


class GoneError(RefusedError):
    """The server knows no such handle or path."""


class DeniedError(RefusedError):
    """This user may not."""


class ReadOnlyError(RefusedError):
    """No user may change this export."""


class ReferredError(RefusedError):
    """That path is on another server."""


class NotReadyError(GuestinitError):
    """The server is alive, and asks us to wait."""


def require_success(status: int) -> None:
    if status in _GONE:
        raise GoneError("it does not export that path")
    if status in _BUSY:
        raise NotReadyError("it is not ready yet")
    if status in _DENIED:
        raise DeniedError("it denies this guest access")
    if status == _READ_ONLY:
        raise ReadOnlyError("it exports that path read-only")
    if status == _WRONGSEC:
        raise WrongSecurityError
    if status == _MOVED:
        raise ReferredError("it refers that path to another server")
    if status:
        raise RefusedError(f"it answers with NFS error {status}")


class Dialect(ABC):
    version: ClassVar[int]

    def __init__(self, connection: Caller) -> None:
        self.connection = connection
        self.mountd_port = 0  # where it is known without asking the portmapper

    def ping(self) -> None:
        self.connection.call(NFS_PROGRAM, self.version, NULL)

    def require_minor_version(self, minor: int) -> None:  # noqa: B027
        """A mount keeps its own, whichever one we speak."""

    def require_flavour(self, root: bytes) -> None:  # noqa: B027
        """Of an export whose root the server has described."""

    @abstractmethod
    def attributes(self, handle: bytes, user: User = ROOT_USER, times: bool = False) -> Attributes:
        """Asking a file's `times` recalls a write delegation, from a guest that may be cut off."""

    def attributes_of(
        self, handles: Sequence[bytes], times: bool = False
    ) -> Mapping[bytes, Attributes]:
        """Those that it gives root in one round trip. A handle that is left out proves nothing."""
        return {}

    @abstractmethod
    def rights(self, handle: bytes, user: User) -> int: ...

    @abstractmethod
    def write_verifier(self, file: bytes, user: User) -> bytes:
        """It is another after each restart. Asking makes the file's ctime stable, and needs no
        more of its data flushed than the first byte."""

    def register(self) -> Optional[ClientId]:
        """A new client id, which holds no state and is never confirmed at this address."""
        return None

    def knows(self, client: ClientId) -> bool:
        return False

    def has_client(self, name: bytes, minor: int) -> bool:
        """Whether it keeps state for a client of this name. Asking changes nothing."""
        return False

    def calls_back_for_times(self) -> bool:
        """Whether it asks the holder of a write delegation for a file's ctime."""
        return False

    @abstractmethod
    def owner(self, handle: bytes) -> User: ...

    @abstractmethod
    def open_export(self, export: str) -> tuple[bytes, Offer]:
        """The handle of the export's root, and how it can be mounted."""

    @abstractmethod
    def names(self, directory: bytes, user: User = ROOT_USER) -> list[bytes]:
        """The first few names in a directory."""

    @abstractmethod
    def listing(self, directory: bytes, page: bytes, user: User = ROOT_USER) -> Listing: ...

    @abstractmethod
    def lookup(self, directory: bytes, name: bytes, user: User = ROOT_USER) -> bytes: ...

    def finish(self) -> None:  # noqa: B027
        """Gives back whatever the server keeps for us."""

    def _with_the_exports(self, rights: int, handle: bytes) -> int:
        """A caller that cannot ask as the writers can still tell a read-only export."""
        if not self.connection.is_one_user:
            return rights
        try:
            if not rights & WRITING_RIGHTS:
                self._remove(handle, b".guestinit-" + os.urandom(16).hex().encode())
        except ReadOnlyError:
            return rights
        except (RefusedError, NotReadyError):
            pass
        return rights | _WRITABLE_EXPORT

    def _remove(self, handle: bytes, name: bytes) -> None:  # noqa: B027
        """Only for its error: nothing has that name."""
