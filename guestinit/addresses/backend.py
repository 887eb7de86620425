"""What the reconciler needs from an operating system."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Optional

from guestinit.addresses.model import IP, Assigned, Failure, Network, Placed

IN_USE = "is using it on this network; it is attached once that host lets it go"


class Backend(ABC):
    """Methods end within a deadline, and raise GuestinitError or OSError if nothing can be done."""

    # These change nothing and need no root.

    @abstractmethod
    def observe(self) -> Network: ...

    def intact(self, network: Network, placed: Placed) -> bool:
        """Whether an attached address has everything that goes with it."""
        return True

    def warning(self, gateway: Optional[IP]) -> Optional[str]:
        """What this system will not do for an address with such a gateway."""
        return None

    @abstractmethod
    def stranded(
        self, network: Network, leaving: Sequence[Assigned], servers: Collection[IP], probe: bool
    ) -> Mapping[Assigned, set[IP]]:
        """The servers that mounts would lose with each address. Only `probe` needs root."""

    # These change things, and report what failed.

    @abstractmethod
    def attach(self, network: Network, batch: Sequence[Placed]) -> Mapping[IP, Failure]:
        """Attaches, completes or restores. What fails before it is finished is undone."""

    @abstractmethod
    def detach(
        self, network: Network, batch: Sequence[Assigned], servers: Collection[IP]
    ) -> Mapping[IP, Failure]: ...

    def sweep(self, network: Network, servers: Collection[IP]) -> Optional[str]:
        """Removes what is ours and belongs to no address."""
        return None
