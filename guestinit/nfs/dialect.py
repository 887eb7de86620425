"""The few things that we ask of a server, whatever its NFS version."""

from abc import ABC, abstractmethod
from typing import ClassVar, Optional

from guestinit.identity import Attributes
from guestinit.model import Offer
from guestinit.nfs.rpc import Connection, KerberosError, RefusedError, SilentError

NFS_PROGRAM, NULL = 100003, 0

# Both versions, and the MOUNT protocol, number their errors alike.
_GONE = (2, 70, 10001, 10014)  # NOENT, STALE, BADHANDLE, FHEXPIRED
_BUSY = (10008, 10013)  # DELAY, GRACE
_DENIED = (1, 13)
_WRONGSEC = 10016


class GoneError(RefusedError):
    """The server knows no such handle or path."""


def require_success(status: int) -> None:
    if status in _GONE:
        raise GoneError("it does not export that path")
    if status in _BUSY:
        raise SilentError("it is not ready yet")
    if status in _DENIED:
        raise RefusedError("it denies this guest access")
    if status == _WRONGSEC:
        raise KerberosError("it wants stronger credentials than AUTH_SYS")
    if status:
        raise RefusedError(f"it answers with NFS error {status}")


class Dialect(ABC):
    version: ClassVar[int]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def ping(self) -> None:
        self.connection.call(NFS_PROGRAM, self.version, NULL)

    def recognise(self, handle: bytes) -> Optional[Attributes]:
        try:
            return self.attributes(handle)
        except GoneError:
            return None

    @abstractmethod
    def attributes(self, handle: bytes) -> Attributes: ...

    @abstractmethod
    def open_export(self, export: str) -> tuple[bytes, Offer]:
        """The handle of the export's root, and how it can be mounted."""

    @abstractmethod
    def names(self, directory: bytes) -> list[bytes]:
        """The first few names in a directory."""

    @abstractmethod
    def lookup(self, directory: bytes, name: bytes) -> bytes: ...

    def finish(self) -> None:  # noqa: B027
        """Gives back whatever the server keeps for us."""
