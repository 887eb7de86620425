"""The stages of a move, and every way from one to another.

The kernel is the record, so no stage is stored. Each plan walks a mount from STEADY for as long as
the facts lead on (`follow.py`). A lock or a pause may then hold it, and the dispatcher adds how its
attempts have gone.
"""

from enum import Enum, auto


class Stage(Enum):
    STEADY = auto()  # its server answers, and no source gives another
    RESOLVING = auto()  # it needs an address, or has been given one that will not do
    PROVING = auto()  # an address is being asked whether it has the volume
    DRAINING = auto()  # the old server may yet carry out a write of ours
    GATHERING = auto()  # the mounts that share its transports must be able to go too
    BLOCKED = auto()  # they cannot
    REMOUNTING = auto()  # so it goes alone, once it is idle
    SWITCHING = auto()  # they go, and I/O must then get through
    HELD = auto()  # by a lock or a pause
    MENDING = auto()  # a half-made move is finished, or a mount with dead handles replaced
    BACKOFF = auto()  # the last attempt failed


class Event(Enum):
    UNSETTLED = auto()
    LEAD = auto()
    PROVEN = auto()
    HARMLESS = auto()
    ALL_CLEAR = auto()
    OBSTACLE = auto()
    REMOUNTABLE = auto()
    MENDABLE = auto()
    HOLD = auto()
    FAILURE = auto()


# An event that is not listed changes nothing.
TRANSITIONS = {
    (Stage.STEADY, Event.UNSETTLED): Stage.RESOLVING,
    (Stage.RESOLVING, Event.LEAD): Stage.PROVING,
    (Stage.RESOLVING, Event.MENDABLE): Stage.MENDING,
    (Stage.PROVING, Event.PROVEN): Stage.DRAINING,
    (Stage.PROVING, Event.MENDABLE): Stage.MENDING,
    (Stage.DRAINING, Event.HARMLESS): Stage.GATHERING,
    (Stage.GATHERING, Event.ALL_CLEAR): Stage.SWITCHING,
    (Stage.GATHERING, Event.OBSTACLE): Stage.BLOCKED,
    (Stage.BLOCKED, Event.REMOUNTABLE): Stage.REMOUNTING,
    # One more address is being asked, and may do better.
    (Stage.DRAINING, Event.LEAD): Stage.PROVING,
    (Stage.GATHERING, Event.LEAD): Stage.PROVING,
    (Stage.BLOCKED, Event.LEAD): Stage.PROVING,
    (Stage.MENDING, Event.LEAD): Stage.PROVING,
    (Stage.SWITCHING, Event.HOLD): Stage.HELD,
    (Stage.REMOUNTING, Event.HOLD): Stage.HELD,
    # It lasts until an attempt succeeds, or none has been made for five minutes.
    (Stage.PROVING, Event.FAILURE): Stage.BACKOFF,
    (Stage.SWITCHING, Event.FAILURE): Stage.BACKOFF,
    (Stage.REMOUNTING, Event.FAILURE): Stage.BACKOFF,
    (Stage.HELD, Event.FAILURE): Stage.BACKOFF,
    (Stage.MENDING, Event.FAILURE): Stage.BACKOFF,
}


def after(stage: Stage, event: Event) -> Stage:
    return TRANSITIONS.get((stage, event), stage)


def has_lead(stage: Stage) -> bool:
    """Whether an address is being checked or moved to, so that no source need be asked for more."""
    return stage in (Stage.PROVING, Stage.SWITCHING, Stage.REMOUNTING, Stage.HELD)
