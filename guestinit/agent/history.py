"""Keeps track of how long each volume has been in trouble, and records what changed."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Callable, Optional

from guestinit.events import Events
from guestinit.model import Mount, Volume
from guestinit.plan import Action, Decision

# Shorter than the lease of any common server: 90 s on Linux and illumos.
_LOCKS_SAFE_FOR = 45
_PAST_TENSE = {
    "mount": "mounted",
    "unmount": "unmounted",
    "remount": "remounted",
    "start": "started",
}


class History:
    def __init__(self, events: Events) -> None:
        self.trouble: dict[str, float] = {}  # since when each volume has needed an address
        self.moves: Counter[str] = Counter()
        self.stall_seconds: dict[str, float] = {}
        self._events = events

    def follow(
        self,
        decisions: Sequence[Decision],
        silent_since: Callable[[Mount], Optional[float]],
        record: bool,
    ) -> list[Mount]:
        """Returns the mounts whose server has just come back where it was."""
        before, self.trouble = self.trouble, {}
        back = []
        for decision in decisions:
            name, mount, since = decision.name, decision.mount, before.get(decision.name)
            if since is None and decision.trouble:
                self.trouble[name] = (mount and silent_since(mount)) or time.monotonic()
            elif since is not None and (
                decision.trouble is not False or decision.state == "moving"
            ):
                self.trouble[name] = since
            elif since is not None and mount and decision.volume and record:
                self._record("recovered", name, f"{mount.address} answers again", mount, since)
                back.append(mount)
        return back

    def acted(self, decision: Decision, action: Action, volumes: Sequence[Volume]) -> None:
        """`volumes` are the wanted ones, since a move takes along those that share a server."""
        name = decision.name
        if action.kind == "move":
            moved = {mount.mountpoint: mount for mount in action.mounts}
            for volume in volumes:
                if mount := moved.get(volume.mountpoint):
                    self._moved("moved", volume.name, mount, action)
        elif action.kind == "remount" and action.mounts[0].address != action.address:
            self._moved("remounted", name, action.mounts[0], action)
        else:
            if action.kind != "unmount":
                self.trouble.pop(name, None)
            why = f"{decision.mountpoint} from {action.address}: {action.why}"
            self._events.add(_PAST_TENSE[action.kind], name, why, address=action.address)

    def _moved(self, kind: str, name: str, mount: Mount, action: Action) -> None:
        self.moves[name] += 1
        why = f"to {action.address} ({action.why})"
        locks = mount if kind == "moved" else None
        self._record(kind, name, why, locks, self.trouble.pop(name, None), address=action.address)

    def _record(
        self,
        kind: str,
        name: str,
        why: str,
        mount: Optional[Mount],
        since: Optional[float],
        **fields: object,
    ) -> None:
        stalled = None if since is None else time.monotonic() - since
        self.stall_seconds[name] = self.stall_seconds.get(name, 0) + (stalled or 0)
        if mount and stalled and mount.version == 4 and stalled > _LOCKS_SAFE_FOR:
            why += "; locks may be lost if the outage outlasted the server's lease"
        elif mount and stalled and mount.version == 3 and kind == "moved":
            why += "; locks may be lost if the server restarted"
        self._events.add(kind, name, why, stalled, **fields)
