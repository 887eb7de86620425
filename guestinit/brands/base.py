"""What the agent needs from a kind of guest, by role.

Every method raises GuestinitError, and ends within a deadline even when a server is dead. Workers
call them, unless they are said to be quick.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Optional, Protocol

from guestinit.config import Config
from guestinit.model import (
    Check,
    Fence,
    Forward,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Move,
    Offer,
    Renewal,
    Tally,
    Vacancy,
    Volume,
    Witness,
    Writes,
)

if TYPE_CHECKING:  # a zone loads nothing of Linux
    from guestinit.linux.stalls import Stalls
    from guestinit.linux.subscriptions import Subscription


class Mounter(ABC):
    """The kernel's NFS client."""

    versions: ClassVar[tuple[int, ...]]  # to try when a volume names none, in order
    can_heal = False

    @abstractmethod
    def observe(self) -> MountTable:
        """The mounts. It only reads, so any thread may call it."""

    def survey(self) -> MountTable:
        """The same for a plan, with what it takes notes to know, as of locks. One at a time."""
        return self.observe()

    @abstractmethod
    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        """Mounts on a directory that exists."""

    @abstractmethod
    def unmount(self, mount: Mount, force: bool = False) -> None:
        """Raises BusyError if it is in use, and HungError if it waits for a dead server."""

    @abstractmethod
    def move(self, moves: Sequence[Move]) -> None:
        """Moves each group with its files open, and returns once I/O gets through."""

    @abstractmethod
    def holders(self, mount: Mount) -> Sequence[Holder]: ...

    @abstractmethod
    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        """The mount's root, or a name in it. For a child, since it may wait for the server."""

    def heal(self, renewal: Renewal) -> None:
        """Replaces a mount in place, wherever it is shown. Raises BusyError if it must wait."""
        raise NotImplementedError

    def defaults(self, volume: Volume) -> tuple[str, ...]:
        """The options that the system's own settings would add to a mount of this volume. Quick."""
        return ()

    def require_mountable(self, path: str) -> None:  # noqa: B027
        """Raises if `mount` would refuse this mountpoint."""

    def seal(self, directory: str, sealed: bool) -> None:  # noqa: B027
        """Makes a bare mountpoint refuse writes. A zone may not clear ZFS's immutable flag."""

    def flush(self, mount: Mount, timeout: float) -> bool:
        """Writes out a busy mount's data, if it can. Only for a server that answers."""
        return False

    def reconnect(self, mount: Mount) -> None:  # noqa: B027
        """Its server is back: spares the mount the rest of TCP's backoff."""


class Insight:
    """What the kernel tells of its mounts without asking a server. A zone's tells nothing."""

    stalls: Optional["Stalls"] = None
    takes_delegations = False  # on version 4

    def tally(self, mount: Mount) -> Optional[Tally]:
        """The changes that its server has answered, if the kernel counts them. Quick."""
        return None

    def evidence(
        self, mounts: Sequence[Mount], silent_since: Optional[float] = None
    ) -> Mapping[Mount, Identity]:
        return {}

    def writes(self, mounts: Sequence[Mount]) -> Mapping[Mount, Writes]:
        return {}

    def unchanged(self) -> Collection[str]:
        """The mountpoints through which this guest is known to have changed nothing."""
        return ()

    def has_forgotten(self) -> bool:
        """Whether it may have dropped files from its cache."""
        return True

    def recall(
        self, mount: Mount, files: Collection[Witness], folders: Collection[Witness]
    ) -> Optional[Mapping[Witness, Witness]]:
        """Those that the kernel remembers, each with the ctime that it was last given."""
        return None

    def client_name(self, mount: Mount) -> bytes:
        """What the kernel has called itself to this mount's server, if that can be known."""
        return b""

    def has_unanswered_change(self, mounts: Sequence[Mount]) -> bool:
        """Whether the server of these mounts may hold a change that it has not carried out."""
        return any(mount.mode == "rw" for mount in mounts)


class Firewall(Protocol):
    def fence(self, fences: Collection[Fence], proven: Mapping[str, float]) -> None:
        """Keeps these fences, which lapse unless it is called again every few seconds.

        `proven` addresses have just shown themselves to be the right servers, to probes that began
        at these times.
        """


class Gate(Protocol):
    def admit(self, vacancy: Vacancy, sources: Collection[str]) -> None:
        """Lets new mounts of these sources, and no others, follow those that have moved. That
        lapses unless it is called again every few seconds."""


class LockRecovery(NamedTuple):
    # Given the root's handle. True if the server has restarted, and the kernel is reclaiming.
    reclaim: Callable[[Mount, bytes], bool]
    # For a mount in `MountTable.stranded`. Raises LockedError while a lock is in use.
    free: Callable[[Mount], None] = lambda _: None


class Relay(NamedTuple):
    prepare: Callable[[], None]  # one may soon be needed
    # Lets a probe reach an address that this guest may have taken, if it may interrupt a relay.
    bypassing: Callable[[str, bool], AbstractContextManager[None]]
    firewall: Firewall  # only for the addresses that are relayed to


class Brand(Mounter):
    """The platform, and the roles that it has."""

    name: ClassVar[str]
    address_backend: ClassVar[str]  # how floating addresses are attached: netlink, ipadm or none
    locks: LockRecovery
    insight = Insight()
    gate: Optional[Gate] = None
    relay: Optional[Relay] = None
    # Makes these the only forwards, and returns them as `MountTable.forwards` will have them.
    forwarding: Optional[Callable[[Mapping[str, Forward]], Mapping[str, str]]] = None

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        self.config = config
        self.root = root  # system files are read from beneath it
        # For mounts that last a moment. Not in `run_dir`: people delete that, and a killed agent
        # may have left a volume here.
        self.staging = (root / "run/guestinit-staging").resolve()

    # These are quick.

    @property
    def firewall(self) -> Optional[Firewall]:
        return None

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

    def requirements(self) -> Sequence[Check]:
        """Those without which nothing can be mounted."""
        return ()

    def lack(self) -> Optional[str]:
        return "; ".join(f"{c.detail}: {c.fix}" for c in self.requirements() if not c.ok) or None

    def displaced(self) -> Collection[str]:
        """The mountpoints on which the platform no longer mounts, because `tidy` took them over."""
        return ()

    # These are for workers.

    def reaching(self, address: str, may_interrupt: bool) -> AbstractContextManager[None]:
        return self.relay.bypassing(address, may_interrupt) if self.relay else nullcontext()

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Whether the tools, kernel support and init wiring that it needs are there."""

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        """Brings what it keeps outside the mount table in line. Called when either changes."""

    def prepare(self, table: MountTable) -> None:
        """Readies what a move of these mounts would otherwise wait for."""

    def let_go(self) -> None:
        """Ends what must not outlive this process."""

    def end_redirects(self) -> None:
        """Those that their mounts can do without."""

    def uninstall(self) -> None:
        """Undoes what it keeps outside the mount table, other than what a mount needs."""

    def leftovers(self) -> Sequence[str]:
        """What would stay after that, and why."""
        return ()
