"""What the commands call."""

import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from typing import Any, Callable, Optional, cast

from guestinit import brands, status
from guestinit.agent import check as checking
from guestinit.agent import control, daemon, requests
from guestinit.agent.loop import Agent
from guestinit.agent.publish import Publisher
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.plan.data import Remount, Replacement
from guestinit.runtime import child, jobs
from guestinit.sources.gather import Caller
from guestinit.status import documents
from guestinit.status.documents import Explanation, Plan, Shutdown, Status, Verification
from guestinit.volumes.claims import Claims
from guestinit.volumes.shutdown import unmount_all

Progress = Callable[[Status], None]

_REFRESH_TIMEOUT = 45
_PREVIEW_TIMEOUT = 30
_REMOUNT_TIMEOUT = 600  # hooks may be slow; every step has a deadline of its own
_MARGIN = 0.3  # seconds kept back from a timeout, for reporting and exiting


def boot(config: Config, timeout: float, progress: Progress) -> Status:
    return _carry_out(config, {"command": "boot"}, timeout, progress)


def refresh(config: Config, progress: Progress) -> Status:
    return _carry_out(config, {"command": "refresh"}, _REFRESH_TIMEOUT, progress)


def remount(config: Config, name: str, asked: Remount) -> Status:
    request = {"command": "remount", "volume": name, **asked._asdict()}
    return _carry_out(config, request, _REMOUNT_TIMEOUT, lambda _: None)


def reload(config: Config) -> None:
    control.ask(config.run_dir, {"command": "reload"}, 10)


def run(load: Callable[[], Config]) -> None:
    daemon.run(load)


def plan(config: Config) -> Plan:
    with preview(config) as agent:
        addresses = agent.preview_addresses()
        problems = documents.problems(config, agent.wanted, addresses)
        error = agent.sources.report().error
        if error and not any(error in problem["message"] for problem in problems):
            problems.append({"subject": "metadata", "message": error})
        return documents.plan(agent.wanted, agent.plan.decisions, addresses, problems)


def explain(config: Config, name: str) -> Explanation:
    with preview(config, thorough=True) as agent:
        decision = requests.decision_on(agent, name)
        # A daemon also knows what it has tried.
        now = status.current(config)
        told = (entry for entry in now["volumes"] if now["daemon"] and entry["name"] == name)
        entry = next(told, agent.journal.status_of(decision))
        listings, warning = agent.sources.listings(name), agent.cannot_follow(decision)
        return documents.explanation(decision, agent.observed, entry, listings, warning)


def check(config: Config, name: str, address: str) -> Verification:
    with closing(Agent(config, brands.load(config), Caller.COMMAND)) as agent:
        return checking.check(agent, name, address)


def holders(config: Config, name: str) -> list[str]:
    guest = brands.load(config)
    paths = {
        volume["mountpoint"]
        for volume in status.current(config)["volumes"]
        if volume["name"] == name
    }
    mounts = [mount for mount in guest.observe().nfs if mount.mountpoint in paths]
    return [str(holder) for mount in mounts for holder in guest.holders(mount)]


def replacement(config: Config, name: str) -> Optional[Replacement]:
    """What `remount` would mount, if that is not known to be the volume that we had."""
    with closing(Agent(config, brands.load(config), Caller.COMMAND)) as agent:
        agent.ask_for_remount(name, Remount())
        _inform(agent, agent.refresh())
        return requests.decision_on(agent, name).unconfirmed


def shutdown(config: Config, timeout: float) -> Shutdown:
    deadline = time.monotonic() + timeout - _MARGIN
    # A daemon would mount them again.
    with suppress(GuestinitError):
        control.ask(config.run_dir, {"command": "quit"}, timeout / 8)
    control.lock(config.run_dir).hold(timeout / 8)  # until the process ends
    guest = brands.load(config)
    left = unmount_all(guest, Claims(config, guest.machine()), deadline - time.monotonic())
    volumes = [documents.volume_status(decision) for decision in left]
    return {"format": documents.FORMAT, "health": "degraded" if left else "ok", "volumes": volumes}


def _carry_out(
    config: Config, request: dict[str, Any], timeout: float, progress: Progress
) -> Status:
    """Through the daemon if there is one, and else here."""
    deadline = time.monotonic() + timeout - _MARGIN
    lock = control.lock(config.run_dir)
    while not lock.hold():
        left = deadline - time.monotonic()
        if left <= 0:
            raise GuestinitError("another guestinit is making changes; try again when it ends")
        if answer := _delegate(config, {**request, "timeout": left}, progress):
            return answer
        time.sleep(0.1)

    caller = Caller.BOOT if request["command"] == "boot" else Caller.COMMAND
    agent = Agent(config, brands.load(config), caller)
    publisher = Publisher(agent, daemon=False)
    try:
        pending = requests.begin(agent, {**request, "timeout": deadline - time.monotonic()})
        while True:
            if agent.step(act=lock.hold()):
                progress(publisher.publish())
            if pending.is_over():
                return publisher.publish(last=True)
            agent.wait(pending.deadline)
    finally:
        agent.close()
        child.kill_all()
        lock.release()


def _delegate(config: Config, request: dict[str, Any], progress: Progress) -> Optional[Status]:
    answer = jobs.submit(lambda: control.ask(config.run_dir, request, request["timeout"] + 5))
    while not futures.wait([answer], 0.5).done:
        progress(status.current(config))
    return cast(Optional[Status], answer.result())


@contextmanager
def preview(config: Config, thorough: bool = False) -> Iterator[Agent]:
    """An agent that has looked at everything and changed nothing.

    If `thorough`, it has also asked CloudAPI about volumes that no other source could follow.
    """
    with closing(Agent(config, brands.load(config), Caller.COMMAND)) as agent:
        _inform(agent, since := agent.refresh())
        if thorough and config.cloudapi and any(map(agent.cannot_follow, agent.plan.decisions)):
            agent.sources.ask_cloudapi()
            _inform(agent, since)
        yield agent


def _inform(agent: Agent, since: float) -> None:
    agent.step(act=False)
    while not agent.is_informed(since) and time.monotonic() < since + _PREVIEW_TIMEOUT:
        agent.wait(since + _PREVIEW_TIMEOUT)
        agent.step(act=False)
