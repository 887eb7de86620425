"""Decides where new mounts of a forwarded address go.

They share the connection of any mount that is there already. So while there is one, the forward
stays with it, and goes on only when it has moved, after the proof. With none, the name is believed,
as `mount` would believe it.
"""

from collections.abc import Container, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Optional

from guestinit.model import (
    FOLLOWED,
    PIN,
    Candidates,
    Mount,
    MountTable,
    Volume,
    is_address,
    is_same_family,
)
from guestinit.plan.facts import where


class Trouble(Enum):
    # Met in carrying it out
    UNABLE = auto()
    NO_DAEMON = auto()
    FAILED = auto()
    NO_ROUTE = auto()
    SILENT = auto()
    # Worked out here
    CHECKING = auto()
    NO_ADDRESS = auto()
    HELD = auto()  # by a mount that nothing would move


class Fault(NamedTuple):
    trouble: Trouble
    detail: str = ""


class Line(NamedTuple):
    """One of `[follow.forward]`, and what is known of it."""

    address: str
    name: str
    candidates: Candidates = Candidates()
    fault: Optional[Fault] = None

    @property
    def given(self) -> list[str]:
        """The addresses that it can have. A packet cannot change between IPv4 and IPv6."""
        found = (candidate.address for candidate in self.candidates.found)
        return [each for each in found if is_same_family(each, self.address)]


def lookups(forward: Mapping[str, str]) -> tuple[Volume, ...]:
    """The sources know a name only as a volume's. Each of these is called by its address."""
    return tuple(Volume(at, name, "/", "", origin=FOLLOWED) for at, name in forward.items())


def forwarded(volume: Volume, forward: Mapping[str, str]) -> Volume:
    """One of our own that is listed at such an address simply goes by the name. A pin stays."""
    host = volume.host if volume.origin == PIN else forward.get(volume.host, volume.host)
    return volume._replace(host=host, listed_host=forward.get(listed := volume.listed_host, listed))


def name_for(mount: Mount, forward: Mapping[str, str]) -> str:
    """On version 4 the kernel may file it with another mount of the same server."""
    return forward.get(mount.first_address) or forward.get(mount.host, "")


def mounts_of(address: str, table: MountTable) -> Sequence[Mount]:
    """Those that connect to this address, or else those that were repointed from it."""
    ours = (mount for mount in table.nfs if mount.is_of_our_network)
    mounts = [mount for mount in ours if mount.options.is_tcp and is_address(mount.address)]
    connecting = [mount for mount in mounts if mount.believed_address == address]
    return connecting or [mount for mount in mounts if mount.first_address == address]


def choices(line: Line, table: MountTable) -> tuple[str, ...]:
    """Best first. With none, new mounts wait, since anybody may have the address by now."""
    if mounts := mounts_of(line.address, table):
        return (mounts[0].address,)
    now = table.forwards.get(line.address)
    # Nothing checks a new mount, so an answer that was only kept from an earlier boot will not do.
    current = (c.address for c in line.candidates.found if c.live and not c.needs_proof)
    usable = [address for address in current if address in line.given]
    stays = [now] if now and (now in line.given or not usable) else []
    return tuple(dict.fromkeys([*stays, *usable]))


def fault(line: Line, table: MountTable, followed: Container[str]) -> Optional[Fault]:
    """`followed` are the groups of mounts that have a volume, whose status speaks for them."""
    target, mounts = table.forwards.get(line.address), mounts_of(line.address, table)
    if line.fault and line.fault.trouble is not Trouble.SILENT:
        return line.fault
    if target is None or line.candidates.pending:
        return Fault(Trouble.CHECKING)
    if line.candidates.notes or not line.given:
        return Fault(Trouble.NO_ADDRESS, "; ".join(line.candidates.notes))
    if not mounts:
        return line.fault if target else Fault(Trouble.CHECKING)
    is_held = target not in line.given and not any(m.group and m.group in followed for m in mounts)
    return Fault(Trouble.HELD, where(mounts[0])) if is_held else None
