"""How a command has an agent act, or only look, while it shows what it is waiting for."""

import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from guestinit import brands, status
from guestinit.agent import control, requests
from guestinit.agent.loop import Agent
from guestinit.agent.publish import Publisher
from guestinit.agent.rescue import Outcome
from guestinit.cli import progress
from guestinit.config import Config, FollowSettings, MetadataSettings
from guestinit.errors import GuestinitError
from guestinit.runtime import child, jobs
from guestinit.sources.gather import Caller
from guestinit.status.documents import Status

MARGIN = 0.3  # seconds kept back from a timeout, for reporting and exiting
_PREVIEW_TIMEOUT = 30


def reload(config: Config) -> None:
    control.ask(config.run_dir, {"command": "reload"}, 10)


def carry_out(config: Config, doing: str, timeout: float = 45, **request: Any) -> Status:
    caller = Caller.BOOT if request["command"] == "boot" else Caller.COMMAND
    status: Status = _answer(config, caller, doing, timeout, request)
    return status


def rescue(
    config: Config, old: str, new: Sequence[str], same_disk: bool, timeout: float
) -> Outcome:
    request = {"command": "move", "old": old, "new": new, "same_disk": same_disk}
    outcome: Outcome = _answer(config, Caller.RESCUE, f"moving from {old}", timeout, request)
    return outcome


def _answer(
    config: Config, caller: Caller, doing: str, timeout: float, request: dict[str, Any]
) -> Any:
    """The request's own document: from the daemon if there is one, and else from here."""
    deadline = time.monotonic() + timeout - MARGIN
    lock = control.lock(config.run_dir)
    with progress.shown(doing, [request["volume"]] if "volume" in request else []) as update:
        while not lock.hold():
            left = deadline - time.monotonic()
            if left <= 0:
                raise GuestinitError("another guestinit is making changes; try again when it ends")
            ask = partial(control.ask, config.run_dir, {**request, "timeout": left}, left + 5)
            answer = jobs.submit(ask)
            while not futures.wait([answer], 0.5).done:
                update(status.current(config))
            if answer.result():
                return answer.result()
            time.sleep(0.1)

        config = _bare(config) if caller is Caller.RESCUE else config
        agent = Agent(config, brands.load(config), caller)
        publisher = Publisher(agent, daemon=False)
        try:
            pending = requests.begin(agent, {**request, "timeout": deadline - time.monotonic()})
            while True:
                if agent.step(act=lock.hold()):
                    if not pending.answer:
                        update(publisher.publish())
                    elif progress.is_seen():
                        update(publisher.document())
                if pending.is_over():
                    if not pending.answer:
                        return publisher.publish(last=True)
                    agent.events.flush(everything=True)
                    return pending.answer()
                agent.wait(pending.deadline)
        finally:
            agent.close()
            child.kill_all()
            lock.release()


def _bare(config: Config) -> Config:
    """With no source to ask, and no fence, which nobody would stay to mind."""
    unlisted = config._replace(volumes=(), follow=FollowSettings(), cloudapi=None)
    return unlisted._replace(metadata=MetadataSettings("none"), fence=False)


@contextmanager
def onlooker(config: Config, doing: str) -> Iterator[Agent]:
    """An agent that is not to change anything."""
    with progress.shown(doing), closing(Agent(config, brands.load(config), Caller.COMMAND)) as it:
        yield it


@contextmanager
def preview(config: Config, thorough: bool = False) -> Iterator[Agent]:
    """An agent that has looked at everything and changed nothing.

    If `thorough`, it has also asked CloudAPI about volumes that no other source could follow.
    """
    with onlooker(config, "asking sources and servers") as agent:
        inform(agent, since := agent.refresh())
        if thorough and config.cloudapi and any(map(agent.cannot_follow, agent.plan.decisions)):
            agent.sources.ask_cloudapi()
            inform(agent, since)
        yield agent


def inform(agent: Agent, since: float) -> None:
    agent.step(act=False)
    while not agent.is_informed(since) and time.monotonic() < since + _PREVIEW_TIMEOUT:
        agent.wait(since + _PREVIEW_TIMEOUT)
        agent.step(act=False)
