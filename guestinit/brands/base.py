"""What the agent needs from a kind of guest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Optional, Protocol

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import (
    Check,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Offer,
    Volume,
    Witness,
)


class Subscription(Protocol):
    def fileno(self) -> int: ...

    def has_news(self) -> bool: ...


class Brand(ABC):
    """Methods raise GuestinitError, and end within a deadline even when a server is dead.

    The main loop calls those in the first part, which must be quick. Workers call the rest.
    """

    name: ClassVar[str]
    versions: ClassVar[tuple[int, ...]]  # NFS versions to try when a volume names none, in order
    address_backend: ClassVar[str]  # how floating addresses are attached: netlink, ipadm or none

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        self.config = config
        self.root = root  # system files are read from beneath it

    @abstractmethod
    def machine(self) -> Machine:
        """The same for root and for other users."""

    @abstractmethod
    def metadata_transport(self) -> str:
        """What `transport = "auto"` means here: `none`, `unix:PATH` or `serial:PATH`."""

    @abstractmethod
    def observe(self) -> MountTable: ...

    def transport(self) -> str:
        """The way to the metadata, as configured or else as this kind of guest has it."""
        configured = self.config.metadata.transport
        return self.metadata_transport() if configured == "auto" else configured

    def stalled(self) -> set[str]:
        """The mountpoints whose I/O has begun to wait since the last call."""
        return set()

    def stall_interval(self) -> float:
        """Seconds until `stalled` is worth calling again."""
        return math.inf

    def wakeups(self) -> Mapping[int, int]:
        """Descriptors, with their poll events, that fire when `observe` would change."""
        return {}

    def subscribe_to_network(self) -> Optional[Subscription]:
        """Rings when a link, address or route changes."""
        return None

    def has_locks(self, mount: Mount) -> bool:
        return False

    def lack(self) -> Optional[str]:
        """What is missing without which nothing can be mounted, and how to get it."""
        return None

    def displaced(self) -> Collection[str]:
        """The mountpoints on which the platform no longer mounts, because `tidy` took them over."""
        return ()

    # For workers

    @abstractmethod
    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        """Mounts on a directory that exists."""

    @abstractmethod
    def unmount(self, mount: Mount, force: bool = False) -> None:
        """Raises BusyError if it is in use, and HungError if it waits for a dead server."""

    @abstractmethod
    def holders(self, mount: Mount) -> Sequence[Holder]: ...

    @abstractmethod
    def seal(self, directory: str, sealed: bool) -> None:
        """Makes a bare mountpoint refuse writes, root's too, where its file system can."""

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Whether the tools, kernel support and init wiring that it needs are there."""

    def evidence(self, mounts: Sequence[Mount]) -> Mapping[str, Identity]:
        """What the kernel itself knows of these mounts, by device, without asking a server."""
        return {}

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        """The mount's root, or a name in it. For a child, since it may wait for the server."""
        return None

    def reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        """True if the mount's server has restarted, and the kernel has been told to reclaim."""
        return False

    def move(self, mounts: Sequence[Mount], address: str, planned: bool = False) -> None:
        """Moves one `Mount.group` with its files open, and returns once I/O gets through."""
        raise GuestinitError(f"a {self.name} guest moves a volume only by remounting it")

    def recover_replies(self, address: str) -> None:
        """After a planned move to this address, sees to the calls that it cut off. Blocks."""
        return

    def flush(self, mount: Mount, timeout: float) -> bool:
        """Writes out a busy mount's data, if it can. Only for a server that answers."""
        return False

    def reconnect(self, mount: Mount) -> None:  # noqa: B027
        """Its server is back: spares the mount the rest of TCP's backoff."""

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:  # noqa: B027
        """Brings what it keeps outside the mount table in line. Called when either changes."""

    def uninstall(self) -> None:  # noqa: B027
        """Undoes what `tidy` did to files that outlive the boot."""
