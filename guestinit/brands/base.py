"""What the agent needs from a kind of guest."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Optional

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import (
    Check,
    Fence,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Move,
    Offer,
    Relaying,
    Vacancy,
    Volume,
    Witness,
    Writes,
)

if TYPE_CHECKING:  # a zone loads nothing of Linux
    from guestinit.linux.stalls import Stalls
    from guestinit.linux.subscriptions import Subscription


class Brand(ABC):
    """Methods raise GuestinitError, and end within a deadline even when a server is dead.

    The main loop calls those in the first part, which must be quick. Workers call the rest.
    """

    name: ClassVar[str]
    versions: ClassVar[tuple[int, ...]]  # NFS versions to try when a volume names none, in order
    address_backend: ClassVar[str]  # how floating addresses are attached: netlink, ipadm or none
    stalls: Optional["Stalls"] = None  # where the kernel counts its requests
    probes_often: ClassVar[bool] = False  # for want of that
    takes_delegations: ClassVar[bool] = False  # on version 4

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        self.config = config
        self.root = root  # system files are read from beneath it
        # For mounts that last a moment. Not in `run_dir`: people delete that, and a killed agent
        # may have left a volume here.
        self.staging = (root / "run/guestinit-staging").resolve()

    @abstractmethod
    def machine(self) -> Machine:
        """The same for root and for other users."""

    @abstractmethod
    def metadata_transport(self) -> str:
        """What `transport = "auto"` means here: `none`, `unix:PATH` or `serial:PATH`."""

    def transport(self) -> str:
        """The way to the metadata, as configured or else as this kind of guest has it."""
        configured = self.config.metadata.transport
        return self.metadata_transport() if configured == "auto" else configured

    def wakeups(self) -> Mapping[int, int]:
        """Descriptors, with their poll events, that fire when `observe` would change."""
        return {}

    def subscribe_to_network(self) -> Optional["Subscription"]:
        """Has news when a link, address or route changes."""
        return None

    def strategy(self, mount: Mount) -> str:
        """How it would be moved."""
        return "remount"

    def defaults(self, volume: Volume) -> tuple[str, ...]:
        """The options that the system's own settings would add to a mount of this volume."""
        return ()

    def changes(self, mount: Mount) -> Optional[int]:
        """How many changes its server has answered, if the kernel counts them."""
        if self.stalls is None or mount.namespace:
            return None
        return self.stalls.changes.get(mount.mountpoint, 0)

    def can_fence(self) -> bool:
        return False

    def relays(self) -> Relaying:
        return "never"

    def requirements(self) -> Sequence[Check]:
        """Those without which nothing can be mounted."""
        return ()

    def lack(self) -> Optional[str]:
        return "; ".join(f"{c.detail}: {c.fix}" for c in self.requirements() if not c.ok) or None

    def displaced(self) -> Collection[str]:
        """The mountpoints on which the platform no longer mounts, because `tidy` took them over."""
        return ()

    # For workers

    @abstractmethod
    def observe(self) -> MountTable: ...

    @abstractmethod
    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        """Mounts on a directory that exists."""

    @abstractmethod
    def unmount(self, mount: Mount, force: bool = False) -> None:
        """Raises BusyError if it is in use, and HungError if it waits for a dead server."""

    @abstractmethod
    def holders(self, mount: Mount) -> Sequence[Holder]: ...

    def seal(self, directory: str, sealed: bool) -> None:  # noqa: B027
        """Makes a bare mountpoint refuse writes. A zone may not clear ZFS's immutable flag."""

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Whether the tools, kernel support and init wiring that it needs are there."""

    def evidence(
        self, mounts: Sequence[Mount], silent_since: Optional[float] = None
    ) -> Mapping[Mount, Identity]:
        """What the kernel itself knows of these mounts, without asking a server."""
        return {}

    def writes(self, mounts: Sequence[Mount]) -> Mapping[Mount, Writes]:
        """Where `takes_delegations`."""
        return {}

    def has_unanswered_change(self, mounts: Sequence[Mount]) -> bool:
        """Whether the server of these mounts may hold a change that it has not carried out."""
        return any(mount.mode == "rw" for mount in mounts)

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        """The mount's root, or a name in it. For a child, since it may wait for the server."""
        return None

    def prepare_relay(self) -> None:  # noqa: B027
        """One may soon be needed."""

    def reaching(self, address: str, may_interrupt: bool) -> AbstractContextManager[None]:
        """For a probe of an address that this guest may have taken for a relay."""
        return nullcontext()

    def reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        """True if the mount's server has restarted, and the kernel has been told to reclaim."""
        return False

    def free_locks(self, mount: Mount) -> None:  # noqa: B027
        """For a mount in `MountTable.stranded`. Raises LockedError while a lock is in use."""

    def move(self, moves: Sequence[Move]) -> None:
        """Moves each `Mount.group` with its files open, and returns once I/O gets through."""
        raise GuestinitError(f"a {self.name} guest moves a volume only by remounting it")

    def flush(self, mount: Mount, timeout: float) -> bool:
        """Writes out a busy mount's data, if it can. Only for a server that answers."""
        return False

    def fence(self, fences: Collection[Fence], proven: Collection[str]) -> None:  # noqa: B027
        """Keeps these fences, which lapse unless it is called again every few seconds.

        `proven` addresses have just shown themselves to be the right servers.
        """

    def admit(self, vacancy: Vacancy, sources: Collection[str]) -> None:  # noqa: B027
        """Lets new mounts of these sources, and no others, follow those that have moved. That
        lapses unless it is called again every few seconds."""

    def reconnect(self, mount: Mount) -> None:  # noqa: B027
        """Its server is back: spares the mount the rest of TCP's backoff."""

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:  # noqa: B027
        """Brings what it keeps outside the mount table in line. Called when either changes."""

    def let_go(self) -> None:  # noqa: B027
        """Ends what must not outlive this process."""

    def uninstall(self) -> None:  # noqa: B027
        """Undoes what it keeps outside the mount table, other than what a mount needs."""

    def leftovers(self) -> Sequence[str]:
        """What would stay after that, and why."""
        return ()
