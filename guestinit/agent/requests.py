"""What a command wants of the agent, and when that is done. The same in a daemon and without."""

import time
from collections.abc import Generator, Mapping
from typing import Any, Callable, NamedTuple, Optional

from guestinit.agent.loop import Agent
from guestinit.agent.rescue import Rescuer
from guestinit.config import is_paused
from guestinit.errors import ConfigError, GuestinitError, UnconfirmedError
from guestinit.plan import Decision
from guestinit.plan.actions import MOUNTING
from guestinit.plan.data import Remount, Replacement
from guestinit.status.sentences import say, words


class Request(NamedTuple):
    deadline: float
    finished: Callable[[], bool]  # raises GuestinitError if it has failed
    end: Callable[[], None] = lambda: None  # due when its command has ended, in whatever way
    answer: Optional[Callable[[], Mapping[str, object]]] = None  # in place of the status

    def is_over(self) -> bool:
        is_late = time.monotonic() >= self.deadline  # first, so that `finished` sees it too
        return self.finished() or is_late


def begin(agent: Agent, request: Mapping[str, Any]) -> Request:
    if request["command"] == "reload":  # the daemon has, and answers once it is in force
        return Request(time.monotonic() + 5, agent.is_current)
    deadline = time.monotonic() + float(request["timeout"])
    if request["command"] == "boot":
        return Request(deadline, lambda: _has_booted(agent))
    if request["command"] == "move":
        new = [*map(str, request["new"])]
        rescuer = Rescuer(agent, str(request["old"]), new, request["same_disk"] is True)
        return Request(deadline, rescuer.is_finished, rescuer.end, rescuer.outcome)
    since = agent.refresh()
    if request["command"] == "remount":
        asked = Remount(request["force"] is True, str(request.get("accepts", "")))
        remount = _remount(agent, str(request["volume"]), asked, since, deadline)
        return Request(deadline, remount.__next__, remount.close)
    return Request(deadline, lambda: agent.is_settled(since))


def decision_on(agent: Agent, name: str) -> Decision:
    if found := [decision for decision in agent.plan.decisions if decision.name == name]:
        return found[0]
    raise ConfigError(f"there is no volume {name}; `guestinit status` lists them")


def refusal(name: str, found: Replacement) -> UnconfirmedError:
    return UnconfirmedError(
        f"{name} was left alone: {say(found.description)}. "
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
    awaited |= agent.forwarder.is_awaited()
    unread = not agent.wanted.complete and (agent.sources.busy() or agent.sources.report().error)
    return not (awaited or unread or agent.is_working() or agent.floating.is_behind(0))


def _remount(
    agent: Agent, name: str, asked: Remount, since: float, deadline: float
) -> Generator[bool, None, None]:
    """Yields False until it is done. It first asks the sources where the volume is now."""
    was_paused = is_paused(name, agent.config.paused)

    def check_wanted() -> None:
        """A pause from before the command does not stop it, and a later one does."""
        nonlocal was_paused
        if is_paused(name, agent.config.paused) and not was_paused:
            raise GuestinitError(f"cannot remount {name}: it has been paused meanwhile")
        if time.monotonic() >= deadline:
            raise GuestinitError(f"cannot remount {name}: it did not end in time")
        was_paused = is_paused(name, agent.config.paused)

    while agent.sources.busy() or not agent.is_current() or _is_taken(agent, name):
        check_wanted()
        yield False
    check_wanted()
    if (decision := decision_on(agent, name)).volume is None:
        raise ConfigError(f"{name} cannot be remounted: {words(decision).reason}")
    if decision.is_followed:
        raise ConfigError(f"{name} is only followed; whoever mounted it must remount it")
    agent.ask_for_remount(name, asked)
    try:
        while agent.remounts.get(name) is asked:
            now = (each for each in agent.plan.decisions if each.name == name)
            decision = next(now, decision._replace(action=None))
            is_late = time.monotonic() >= deadline and decision.why
            if is_late or (agent.is_settled(since) and not decision.action):
                if decision.unconfirmed:
                    raise refusal(name, decision.unconfirmed)
                raise GuestinitError(f"cannot remount {name}: {words(decision).reason}")
            check_wanted()
            yield False
    finally:  # a request that outlived its command could force a mount days later
        if agent.remounts.get(name) is asked:
            del agent.remounts[name]
            agent.look_again()
    if failure := agent.dispatcher.failure_of(decision.mountpoint):
        raise GuestinitError(f"cannot remount {name}: {failure}")
    while True:
        yield agent.is_settled(since)


def _is_taken(agent: Agent, name: str) -> bool:
    """Whether another command's remount is to come or under way."""
    running = (d.action for d in agent.dispatcher.running.values() if d.name == name)
    return name in agent.remounts or any(isinstance(a, MOUNTING) and a.asked for a in running)
