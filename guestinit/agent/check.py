"""`guestinit check`: has an agent that only looks rehearse a move, and says how it went."""

import time
from functools import cache

from guestinit.agent import requests
from guestinit.agent.loop import Agent
from guestinit.errors import ConfigError, GuestinitError
from guestinit.model import Mount, Volume, listed
from guestinit.nfs import reach
from guestinit.plan import Decision
from guestinit.plan.rehearsal import Rehearsal, Trial, rehearse
from guestinit.status.documents import FORMAT, Verification
from guestinit.status.sentences import CHECK_STEPS, say, words

_TIMEOUT, _SOURCES_TIMEOUT = 30, 3


def check(agent: Agent, name: str, address: str) -> Verification:
    decision, volume, rehearsal = _rehearse(agent, name, address)
    diagnose = cache(reach.diagnose)

    def diagnosed(trial: Trial) -> Trial:
        obstacle = diagnose(address, trial.port) if trial.cause == "no-answer" else None
        return trial._replace(cause=obstacle.cause, detail=obstacle.detail) if obstacle else trial

    trials = [*map(diagnosed, rehearsal.trials)]
    failed = next((trial for trial in trials if trial.cause), None)
    reason = say(failed.detail) if failed else None
    if failed and failed is not trials[0]:
        neighbour = failed.mountpoint or "a mount in another namespace"
        reason = f"{neighbour} shares its connection, and for that one, {reason}"

    strategy, warnings, mount = rehearsal.action, [*map(say, rehearsal.warnings)], decision.mount
    if mount and strategy == "remount" and (holders := agent.brand.holders(mount)):
        users = listed([*map(str, holders)])
        has_hook = volume.hooks and volume.hooks.stop
        warnings.append(f"{'its stop hook must end' if has_hook else 'it would wait for'} {users}")
    step = CHECK_STEPS[failed.cause] if failed and failed.cause else None
    return {
        "format": FORMAT,
        "volume": name,
        "address": address,
        "ok": not failed,
        "cause": failed.cause if failed else None,
        "server": trials[0].server,
        "reason": reason,
        "next": step.format(address=address, export=failed.export) if step and failed else None,
        "strategy": _way(mount) if mount and strategy == "move" else strategy,
        "files_stay_open": strategy in (None, "move"),
        "mounts": [
            {
                "mountpoint": trial.mountpoint or None,
                "export": trial.export or None,
                "cause": trial.cause,
                "server": trial.server,
                "detail": say(trial.detail) or None,
            }
            for trial in trials
        ],
        "warnings": warnings,
    }


def _way(mount: Mount) -> str:
    return mount.route.way if mount.group else "relay"


def _rehearse(agent: Agent, name: str, address: str) -> tuple[Decision, Volume, Rehearsal]:
    began, holders = time.monotonic(), cache(agent.brand.holders)
    while time.monotonic() < began + _TIMEOUT:
        agent.step(act=False)
        # A source that is down must not hold up a check that has no need of it.
        is_listed = any(volume.name == name for volume in agent.wanted.volumes)
        is_late = is_listed and time.monotonic() >= began + _SOURCES_TIMEOUT
        if agent.is_current() and (is_late or not agent.sources.busy()):
            decision = requests.decision_on(agent, name)
            if decision.volume is None:
                raise ConfigError(f"{name} cannot be checked: {words(decision).reason}")
            mount, observed = decision.mount, agent.observed
            if mount and (why := decision.unprotected):
                trial = Trial(mount.mountpoint, mount.export, mount.port, "unprotected", why)
                return decision, decision.volume, Rehearsal((), (trial,), "remount")
            if mount and observed.means.relaying != "never":
                observed = observed._replace(busy={mount.mountpoint: bool(holders(mount))})
            rehearsal = rehearse(agent.wanted, observed, decision.volume, address)
            if rehearsal.trials:
                return decision, decision.volume, rehearsal
            agent.also_ask(rehearsal.questions)
        agent.wait(time.monotonic() + 0.5)
    raise GuestinitError(f"the check of {name} did not end within {_TIMEOUT} s; try it again")
