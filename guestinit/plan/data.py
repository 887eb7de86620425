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
    Rescue,
    Volume,
    Why,
)
from guestinit.plan.actions import Action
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
    description: Why


class Notes(NamedTuple):
    """What we have written down."""

    claims: Mapping[str, Claim] = {}  # by mountpoint
    aliases: Mapping[str, Alias] = {}  # by mountpoint
    stopped: frozenset[str] = frozenset()  # volumes whose stop hook ran and start hook has not
    known: frozenset[str] = frozenset()  # the names under which a volume's identity is noted
    replaced: frozenset[str] = frozenset()  # devices whose mounts we have healed


class Means(NamedTuple):
    """What this guest can do."""

    versions: tuple[int, ...] = (4, 3)
    can_fence: bool = False
    relaying: Relaying = "never"
    can_heal: bool = False  # replace a mount in place


class Observed(NamedTuple):
    table: MountTable
    candidates: Mapping[str, Candidates] = {}  # by volume name
    findings: Mapping[Question, Finding] = {}
    notes: Notes = Notes()
    means: Means = Means()
    # Of volumes, by name
    paused: frozenset[str] = frozenset()
    remounts: Mapping[str, Remount] = {}  # asked for
    looked_up: frozenset[str] = frozenset()  # in trouble, and the sources have been asked since
    unpinned: Mapping[str, Candidates] = {}  # what the sources say of one that is pinned
    # Of mountpoints
    in_upkeep: frozenset[str] = frozenset()  # its locks may yet be reclaimed
    busy: Mapping[str, bool] = {}  # for those that might need a relay
    # Of addresses
    doubted: frozenset[str] = frozenset()  # it has missed a call, and is being asked
    leaving: frozenset[str] = frozenset()  # it is reached only from an address that is going
    reoccupied: frozenset[str] = frozenset()  # it was vacated, and another server answers there
    rescues: Mapping[str, Rescue] = {}  # an operator wants its mounts moved


class Locks(NamedTuple):
    stranded: bool = False  # the server may keep some that nobody here can release
    lost: Optional[str] = None  # whose the server has dropped, and why
    awaited: bool = False  # the kernel does not tell us when they are released


class Pending(NamedTuple):
    """A move that has been announced, and not made."""

    address: str
    is_refused: bool = False  # the address has not proved that it has the volume


class Decision(NamedTuple):
    """Where one volume stands, and the one thing to do about it now."""

    name: str
    mountpoint: str  # "" for an invalid entry that names none
    state: State
    why: tuple[Why, ...] = ()
    origin: Optional[str] = None
    volume: Optional[Volume] = None
    mount: Optional[Mount] = None
    action: Optional[Action] = None
    # Whether it needs an address that it does not have. None while answers are awaited.
    trouble: Optional[bool] = False
    stage: Stage = Stage.STEADY
    locks: Locks = Locks()
    pending: Optional[Pending] = None
    alias: Optional[Alias] = None
    unconfirmed: Optional[Replacement] = None
    unprotected: Optional[Why] = None  # it would not be followed if it moved

    def because(self, topic: str, **facts: object) -> "Decision":
        return self._replace(why=(Why(topic, facts),))

    def blocked(self, topic: str, **facts: object) -> "Decision":
        return self._replace(state="blocked", why=(Why(topic, facts),))

    def also(self, topic: str, **facts: object) -> "Decision":
        return self._replace(why=(*self.why, Why(topic, facts)))

    def above_all(self, topic: str, **facts: object) -> "Decision":
        return self._replace(why=(Why(topic, facts), *self.why))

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
