"""What a command wants of the agent, and when that is done. The same in a daemon and without."""

import time
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from guestinit.agent.loop import Agent
from guestinit.errors import ConfigError, GuestinitError


class Request(NamedTuple):
    deadline: float
    finished: Callable[[], bool]  # raises GuestinitError if it has failed

    def is_over(self) -> bool:
        return self.finished() or time.monotonic() >= self.deadline


def begin(agent: Agent, request: Mapping[str, Any]) -> Request:
    deadline = time.monotonic() + float(request["timeout"])
    if request["command"] == "boot":
        return Request(deadline, lambda: _has_booted(agent))
    since = agent.refresh()
    if request["command"] == "remount":
        remount = _Remount(agent, str(request["volume"]), request["force"] is True, since, deadline)
        return Request(deadline, remount.finished)
    return Request(deadline, lambda: agent.is_settled(since))


def _has_booted(agent: Agent) -> bool:
    """Whether waiting could bring nothing more. A server or network that is late may yet come."""
    decisions = agent.decisions()
    awaited = any(
        d.state in ("waiting", "moving", "unreachable")
        or (d.state == "mounted" and d.trouble is None)
        for d in decisions
    )
    unread = not agent.wanted.complete and (agent.sources.busy() or agent.sources.report().error)
    return not (awaited or unread or agent.is_working() or agent.floating.is_behind(0))


class _Remount:
    """First looks at the sources, so that it mounts from where the volume is now."""

    def __init__(self, agent: Agent, name: str, force: bool, since: float, deadline: float) -> None:
        self._agent, self._name, self._force = agent, name, force
        self._since, self._deadline = since, deadline
        self._asked = False

    def finished(self) -> bool:
        agent, name = self._agent, self._name
        decision = next((d for d in agent.plan.decisions if d.name == name), None)
        if not self._asked:
            if agent.sources.busy():
                return False
            if decision is None or decision.volume is None:
                raise ConfigError(
                    f"{name} cannot be remounted: {decision.reason}"
                    if decision
                    else f"there is no volume {name}; `guestinit status` lists them"
                )
            self._asked = True
            agent.ask_for_remount(name, self._force)
            return False
        if name not in agent.remounts:
            if failure := decision and agent.dispatcher.failure_of(decision.mountpoint):
                raise GuestinitError(f"cannot remount {name}: {failure}")
            return agent.is_settled(self._since)
        # A request must not outlive its command, or it could force a mount days later.
        is_hopeless = agent.is_settled(self._since) and not (decision and decision.action)
        if is_hopeless or time.monotonic() >= self._deadline:
            del agent.remounts[name]
            agent.look_again()
            raise GuestinitError(f"cannot remount {name}: {decision and decision.reason}")
        return False
