"""The few things that we ask of a server, whatever its NFS version."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, ClientId, Offer, User
from guestinit.nfs.rpc import Connection, KerberosError, RefusedError

NFS_PROGRAM, NULL = 100003, 0
FILE, FOLDER, SYMLINK = 1, 2, 5
EVERY_RIGHT, WRITING_RIGHTS = 0x3F, 0x1C  # of ACCESS; the latter are MODIFY, EXTEND and DELETE
FIRST_PAGE = bytes(16)  # a cookie and its verifier

# Both versions, and the MOUNT protocol, number their errors alike.
_GONE = (2, 70, 10001, 10014)  # NOENT, STALE, BADHANDLE, FHEXPIRED
_BUSY = (10008, 10013)  # DELAY, GRACE
_DENIED = (1, 13)
_WRONGSEC, _MOVED = 10016, 10019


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
    if status == _WRONGSEC:
        raise KerberosError("it wants stronger credentials than AUTH_SYS")
    if status == _MOVED:
        raise ReferredError("it refers that path to another server")
    if status:
        raise RefusedError(f"it answers with NFS error {status}")


class Dialect(ABC):
    version: ClassVar[int]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.mountd_port = 0  # where it is known without asking the portmapper

    def ping(self) -> None:
        self.connection.call(NFS_PROGRAM, self.version, NULL)

    def require_minor_version(self, minor: int) -> None:  # noqa: B027
        """A mount keeps its own, whichever one we speak."""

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
