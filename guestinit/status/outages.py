"""Keeps track of how long each volume has been in trouble, and records what changed."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Callable, Optional

from guestinit.model import Mount
from guestinit.plan import Action, Decision
from guestinit.plan.actions import MOUNTING
from guestinit.runtime.logs import span
from guestinit.status.sentences import say


class Outages:
    def __init__(
        self, record: Callable[..., None], waited: Callable[[str], Optional[float]]
    ) -> None:
        """`waited` gives the seconds since a volume's move was announced."""
        self.trouble: dict[str, float] = {}  # since when each volume has needed an address
        self.moves: Counter[str] = Counter()
        self.stall_seconds: dict[str, float] = defaultdict(float)
        self._add_event = record
        self._waited = waited

    def follow(
        self,
        decisions: Sequence[Decision],
        silent_since: Callable[[Mount], Optional[float]],
        record: bool,
    ) -> list[Mount]:
        """Returns the mounts whose server has just come back where it was."""
        before, self.trouble = self.trouble, {}
        back = []
        for name in self.stall_seconds.keys() - {decision.name for decision in decisions}:
            del self.moves[name], self.stall_seconds[name]
        for decision in decisions:
            name, mount, since = decision.name, decision.mount, before.get(decision.name)
            is_unsettled = decision.trouble is not False or decision.state == "moving"
            if since is None and decision.trouble:
                self.trouble[name] = (mount and silent_since(mount)) or time.monotonic()
            elif since is not None and is_unsettled:
                self.trouble[name] = since
            elif since is not None and mount and decision.volume and record:
                self._record("recovered", name, f"{mount.address} answers again", since)
                back.append(mount)
        return back

    def reclaiming(self, name: str, address: str) -> None:
        why = f"{address} has restarted, so its version 3 locks are being reclaimed"
        self._add_event("reclaiming", name, why)

    def acted(self, decision: Decision, action: Action, others: Sequence[Decision]) -> None:
        """`others` are the plan's, since a move takes along those that share a server."""
        name, why = decision.name, f"to {action.address} ({say(action.why)})"
        if isinstance(action, MOUNTING) and action.replaces:
            self._add_event("replaced", name, f"by what {action.address} has: {action.replaces}")
        if action.kind == "move":
            moved = {mount.device for mount in action.mounts}
            for volume, mount in ((other.volume, other.mount) for other in others):
                if not (volume and mount and mount.device in moved):
                    continue
                first = action.mounts[0]
                if first.route.condition == "disturbed" and first.address == action.address:
                    self._record("restored", volume.name, why, self.trouble.pop(volume.name, None))
                else:
                    self._moved("moved", volume.name, why, action.address)
        elif action.kind == "unlock":
            self._add_event("unlocked", name, f"{action.address} has no stranded locks any more")
        elif action.kind == "remount" and action.mount.address != action.address:
            self._moved("remounted", name, why, action.address)
        else:
            if action.kind != "unmount":
                self.trouble.pop(name, None)
            why = f"{decision.mountpoint} from {action.address}: {say(action.why)}"
            self._add_event(f"{action.kind}ed", name, why, address=action.address)

    def _moved(self, kind: str, name: str, why: str, address: str) -> None:
        self.moves[name] += 1
        if (waited := self._waited(name)) is not None:
            why, waited = f"{why}; {span(waited)} after it was announced", round(waited, 2)
        self._record(kind, name, why, self.trouble.pop(name, None), address=address, waited=waited)

    def _record(
        self, kind: str, name: str, why: str, since: Optional[float], **fields: object
    ) -> None:
        stalled = None if since is None else time.monotonic() - since
        self.stall_seconds[name] += stalled or 0
        self._add_event(kind, name, why, stalled, **fields)
