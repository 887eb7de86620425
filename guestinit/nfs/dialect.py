"""The few things that we ask of a server, whatever its NFS version."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, Offer, User
from guestinit.nfs.rpc import Connection, KerberosError, RefusedError

NFS_PROGRAM, NULL = 100003, 0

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

    def fileids(self, handles: Sequence[bytes]) -> Mapping[bytes, int]:
        """Those that it gives root in one round trip. A handle that is left out proves nothing."""
        return {}

    @abstractmethod
    def owner(self, handle: bytes) -> User: ...

    @abstractmethod
    def open_export(self, export: str) -> tuple[bytes, Offer]:
        """The handle of the export's root, and how it can be mounted."""

    @abstractmethod
    def names(self, directory: bytes, user: User = ROOT_USER) -> list[bytes]:
        """The first few names in a directory."""

    @abstractmethod
    def lookup(self, directory: bytes, name: bytes, user: User = ROOT_USER) -> bytes: ...

    def finish(self) -> None:  # noqa: B027
        """Gives back whatever the server keeps for us."""
