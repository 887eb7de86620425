"""What the planner can ask for. Each has its `kind`, since tuples of two types can be equal."""

from typing import Literal, NamedTuple, Optional, Union

from guestinit import model


class Mount(NamedTuple):
    address: str
    why: model.Why
    finding: model.Finding
    renews: bool = False  # the volume is taken to be the same, although its handles are new
    asked: bool = False  # by an operator
    replaces: str = ""  # why the volume that was asked for may not be the one that we had
    kind: Literal["mount"] = "mount"


class InPlace(NamedTuple):
    """How a mount with dead handles is replaced wherever it is shown, with no moment between."""

    spared: tuple[model.Mount, ...] = ()  # binds of it that are not this volume's to replace
    # Once it need not be idle, the question to which its root must still be refused.
    last_look: Optional[model.Question] = None


class Remount(NamedTuple):
    address: str
    why: model.Why
    mount: model.Mount
    renews: bool = False  # these three as for a Mount
    asked: bool = False
    replaces: str = ""
    force: bool = False
    spares_hooks: bool = False  # its services could not drain, and a relay can be had instead
    in_place: Optional[InPlace] = None
    kind: Literal["remount"] = "remount"


class Move(NamedTuple):
    address: str
    why: model.Why
    mounts: tuple[model.Mount, ...]  # the volume's own first
    planned: bool = False  # from an address that still answers
    is_same_server: bool = False  # to another address of the running server
    # What must still hold once no more calls can reach the old server:
    proofs: tuple[model.Question, ...] = ()  # that another instance lacks nothing of these mounts
    needs_calm: bool = False  # that the old one, which may be asleep, has no change of ours
    kind: Literal["move"] = "move"


class Unmount(NamedTuple):
    address: str
    why: model.Why
    mount: model.Mount
    kind: Literal["unmount"] = "unmount"


class Unlock(NamedTuple):
    """Frees stranded locks."""

    address: str
    why: model.Why
    mount: model.Mount
    kind: Literal["unlock"] = "unlock"


class Start(NamedTuple):
    """Runs the start hook."""

    address: str
    why: model.Why
    kind: Literal["start"] = "start"


Action = Union[Mount, Remount, Move, Unmount, Unlock, Start]
MOUNTING = (Mount, Remount)
