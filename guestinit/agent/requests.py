"""What a command wants of the agent, and when that is done. The same in a daemon and without."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple

from guestinit.agent.loop import Agent
from guestinit.errors import ConfigError, GuestinitError, UnconfirmedError
from guestinit.plan import Decision
from guestinit.plan.data import Remount, Replacement


class Request(NamedTuple):
    deadline: float
    finished: Callable[[], bool]  # raises GuestinitError if it has failed

    def is_over(self) -> bool:
        return self.finished() or time.monotonic() >= self.deadline


def begin(agent: Agent, request: Mapping[str, Any]) -> Request:
    if request["command"] == "reload":  # the daemon has, and answers once it is in force
        return Request(time.monotonic() + 5, agent.is_current)
    deadline = time.monotonic() + float(request["timeout"])
    if request["command"] == "boot":
        return Request(deadline, lambda: _has_booted(agent))
    since = agent.refresh()
    if request["command"] == "remount":
        asked = Remount(request["force"] is True, str(request.get("accepts", "")))
        remount = _remount(agent, str(request["volume"]), asked, since, deadline)
        return Request(deadline, remount.__next__)
    return Request(deadline, lambda: agent.is_settled(since))


def decision_on(agent: Agent, name: str) -> Decision:
    if found := [decision for decision in agent.plan.decisions if decision.name == name]:
        return found[0]
    raise ConfigError(f"there is no volume {name}; `guestinit status` lists them")


def refusal(name: str, found: Replacement) -> UnconfirmedError:
    return UnconfirmedError(
        f"{name} was left alone: {found.description}. "
        "If that address is a mistake, correct its source; otherwise --yes accepts what is there"
    )


def _has_booted(agent: Agent) -> bool:
    """Whether waiting could bring nothing more. A server or network that is late may yet come."""
    decisions = (decision for decision in agent.decisions() if not decision.is_followed)
    awaited = any(
        d.state in ("waiting", "moving", "unreachable")
        or (d.state == "mounted" and d.trouble is None)
        for d in decisions
    )
    unread = not agent.wanted.complete and (agent.sources.busy() or agent.sources.report().error)
    return not (awaited or unread or agent.is_working() or agent.floating.is_behind(0))


def _remount(
    agent: Agent, name: str, asked: Remount, since: float, deadline: float
) -> Iterator[bool]:
    """Yields False until it is done. It first asks the sources where the volume is now."""
    while agent.sources.busy() or not agent.is_current():
        yield False
    if (decision := decision_on(agent, name)).volume is None:
        raise ConfigError(f"{name} cannot be remounted: {decision.reason}")
    if decision.is_followed:
        raise ConfigError(f"{name} is only followed; whoever mounted it must remount it")
    agent.ask_for_remount(name, asked)
    while name in agent.remounts:
        now = (each for each in agent.plan.decisions if each.name == name)
        decision = next(now, decision._replace(action=None))
        # A request must not outlive its command, or it could force a mount days later.
        if (agent.is_settled(since) and not decision.action) or time.monotonic() >= deadline:
            del agent.remounts[name]
            agent.look_again()
            if decision.unconfirmed:
                raise refusal(name, decision.unconfirmed)
            raise GuestinitError(f"cannot remount {name}: {decision.reason}")
        yield False
    if failure := agent.dispatcher.failure_of(decision.mountpoint):
        raise GuestinitError(f"cannot remount {name}: {failure}")
    while True:
        yield agent.is_settled(since)
