"""What the planner is given, and what it decides."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Optional

from guestinit.model import (
    Candidates,
    Fence,
    Finding,
    Mount,
    MountTable,
    Question,
    Relaying,
    Volume,
)
from guestinit.plan.actions import Action
from guestinit.plan.causes import Cause
from guestinit.plan.move import Stage

State = Literal[
    "mounted",
    "waiting",
    "unreachable",
    "moving",
    "stale",
    "blocked",
    "unmounting",
    "paused",
    "invalid",
]


class Claim(NamedTuple):
    """Our note that we made a mount, since the kernel keeps no owner for one."""

    name: str
    export: str
    mode: str
    options: tuple[str, ...]
    hidden: tuple[str, ...] = ()  # some of the local files that the mount covers
    device: Optional[str] = None  # unknown until the mount is there

    def covers(self, mount: Mount) -> bool:
        return self.export == mount.export and self.device in (None, mount.device)


class Alias(NamedTuple):
    """Our note of what was asked for, where the mount table shows something else."""

    export: str
    device: str
    is_referred: bool = False  # to another server, whose address no source gives
    # On version 4 the kernel knows a server by more than its address, and keeps to the first.
    trunked_from: str = ""


ANYTHING = "*"


class Remount(NamedTuple):
    """An operator's request."""

    force: bool = False
    accepts: str = ""  # the key of the Replacement that a person was shown, or ANYTHING


class Replacement(NamedTuple):
    """What a remount has found in the volume's place."""

    key: str  # differs for another address, volume or verdict
    description: str


class Observed(NamedTuple):
    table: MountTable
    candidates: Mapping[str, Candidates] = {}  # by volume name
    findings: Mapping[Question, Finding] = {}
    claims: Mapping[str, Claim] = {}  # by mountpoint
    versions: tuple[int, ...] = (4, 3)
    paused: frozenset[str] = frozenset()
    leaving: frozenset[str] = frozenset()  # servers reached only from an address that is going
    stopped: frozenset[str] = frozenset()  # volumes whose stop hook ran and start hook has not
    remounts: Mapping[str, Remount] = {}  # asked for
    looked_up: frozenset[str] = frozenset()  # in trouble, and the sources have been asked since
    noted: frozenset[str] = frozenset()  # the names under which a volume's identity is known
    can_fence: bool = False
    unpinned: Mapping[str, Candidates] = {}  # what the sources say of a volume that is pinned
    in_upkeep: frozenset[str] = frozenset()  # mountpoints whose locks may yet be reclaimed
    relaying: Relaying = "never"
    busy: Mapping[str, bool] = {}  # by mountpoint, for those that might need a relay
    aliases: Mapping[str, Alias] = {}  # by mountpoint
    doubted: frozenset[str] = frozenset()  # addresses that have missed a call, and are being asked
    reoccupied: frozenset[str] = frozenset()  # vacated addresses at which another server answers


class Pending(NamedTuple):
    """A move that has been announced, and not made."""

    address: str
    is_refused: bool = False  # the address has not proved that it has the volume


class Decision(NamedTuple):
    """Where one volume stands, and the one thing to do about it now."""

    name: str
    mountpoint: str  # "" for an invalid entry that names none
    state: State
    reason: Optional[str] = None
    next: Optional[str] = None
    origin: Optional[str] = None
    volume: Optional[Volume] = None
    mount: Optional[Mount] = None
    action: Optional[Action] = None
    # Whether it needs an address that it does not have. None while answers are awaited.
    trouble: Optional[bool] = False
    stage: Stage = Stage.STEADY
    stranded: bool = False  # its server may keep locks that nobody here can release
    lost_locks: Optional[str] = None  # whose locks the server has dropped, and why
    awaits_locks: bool = False  # the kernel does not tell us when they are released
    pending: Optional[Pending] = None
    alias: Optional[Alias] = None
    unconfirmed: Optional[Replacement] = None
    unprotected: Optional[str] = None  # why it would not be followed if it moved
    cause: Optional[Cause] = None  # of the `reason`

    def because(self, cause: Cause, reason: str, step: Optional[str] = None) -> "Decision":
        return self._replace(cause=cause, reason=reason, next=step)

    def blocked(self, cause: Cause, reason: str, step: str) -> "Decision":
        return self._replace(state="blocked", cause=cause, reason=reason, next=step)

    @property
    def is_followed(self) -> bool:
        return bool(self.volume and self.volume.is_followed)

    @property
    def has_its_export(self) -> bool:
        volume, mount = self.volume, self.mount
        return bool(volume and mount and (self.alias or volume.export == mount.export))


class Plan(NamedTuple):
    decisions: tuple[Decision, ...] = ()
    questions: tuple[Question, ...] = ()  # to be asked, and asked again, while they stand
    fences: frozenset[Fence] = frozenset()
