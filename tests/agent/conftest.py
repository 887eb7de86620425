"""`guest`: the real agent in this process, on the world in `world.py` and a clock of the test's."""

import math
import sys
import time
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from guestinit.agent import check, loop, requests
from guestinit.agent.publish import Publisher
from guestinit.config import Config
from guestinit.model import Volume
from guestinit.nfs import reach, server
from guestinit.runtime import child, jobs
from guestinit.sources.gather import Caller
from guestinit.status.events import Events
from tests.agent.world import Connection, Kernel, Killed, Nfs, Sources, World
from tests.standins.disk import Disk


class Guest(World):
    """Background jobs run one at a time between the loop's turns. `pick` chooses the next."""

    def __init__(self, folder, patch):
        super().__init__()
        self.folder = folder.resolve()
        self.config = Config(folder / "config.toml", "kvm", folder / "state", folder / "run")
        self.moves_live = True
        self.agent = None
        self.pick = deque.popleft
        self._jobs = deque()

        clock = SimpleNamespace(**{**vars(time), "monotonic": lambda: self.now})
        clock.time_ns = lambda: int(self.now * 1e9)
        patch.setattr(Disk, "clock", 0)
        patch.setattr(Disk, "time", clock.time_ns)
        for name, module in list(sys.modules.items()):
            if name.startswith("guestinit") and getattr(module, "time", None) is time:
                patch.setattr(module, "time", clock)
        patch.setattr(reach, "diagnose", lambda *_: None)
        patch.setattr(jobs, "submit", self._submit)
        patch.setattr(child, "call", self._call)
        patch.setattr(child, "run", self._run_hook)
        patch.setattr(loop, "Sources", lambda *_: Sources(self))
        patch.setattr(server, "Connection", lambda at, _, timeout: Connection(self, at, timeout))
        patch.setattr(server, "round_trips", {})
        patch.setattr(server, "_DIALECTS", {4: Nfs})

    def path(self, name):
        return f"{self.folder}/mnt/{name}"

    def serve(self, name, address, export="/data", number=1):
        """A new volume, whose root handle is that of every other with its `number`."""
        disk = Disk(bytes([1, 0, 1, 0, number, 0, 0, 0])).make("file")
        disk.name = name
        self.servers.setdefault(address, {})[export] = disk
        return disk

    def want(self, name, address, export="/data", **fields):
        self.volumes[name] = Volume(name, f"{name}.test", export, self.path(name), **fields)
        self.names[name] = address

    def move_server(self, old, new, keeps_old=False):
        self.servers[new] = self.servers[old] if keeps_old else self.servers.pop(old)
        self.names = {name: new if at == old else at for name, at in self.names.items()}

    def brand(self, config):
        return Kernel(config, self, self.moves_live)

    def kill(self):
        if self.agent:
            self.agent.close()
        self.agent, self.is_killed = None, False
        self._jobs.clear()

    def turn(self):
        """One turn of the loop, and one job. False if there was nothing to do."""
        if self.agent is None:
            self.agent = loop.Agent(self.config, self.brand(self.config), Caller.DAEMON)
            self.publisher = Publisher(self.agent, daemon=True)
        try:
            if changed := self.agent.step():
                for volume in self.publisher.publish()["volumes"]:
                    has_reason = volume["reason"] or volume["state"] == "paused"
                    assert bool(volume["cause"]) == bool(has_reason), volume
                    if volume["state"] in ("unreachable", "stale", "blocked", "invalid"):
                        assert volume["reason"] and volume["next"], volume
            if not self._jobs:
                return changed
            self._finish_a_job()
        except Killed:
            self.kill()
        if self.is_killed:
            self.kill()
        return True

    def finish_jobs(self):
        while self._jobs:
            self._finish_a_job()

    def run(self, seconds=30):
        """Returns the steps that changed something."""
        start, end = len(self.steps), self.now + seconds
        for _ in range(100_000):
            if not self.turn():
                if self.now >= end:
                    return [s[6:] for s in self.steps[start:] if s.startswith("after ")]
                self.now = min(end, max(self.agent.next_due(), math.nextafter(self.now, end)))
        raise AssertionError("the agent never rests")

    def command(self, command, **fields):
        pending = requests.begin(self.agent, {"command": command, "timeout": 60, **fields})
        while not pending.is_over():
            self.run(0.5)

    def status(self, name=None):
        document = self.publisher.document()
        return next(v for v in document["volumes"] if v["name"] == name) if name else document

    def check(self, name, address):
        agent = loop.Agent(self.config, self.brand(self.config), Caller.COMMAND)
        agent.wait = lambda _: self.finish_jobs()
        try:
            return check.check(agent, name, address)
        finally:
            agent.close()

    def reconfigure(self, **settings):
        self.config = self.config._replace(**settings)
        self.agent.reconfigure(self.config)

    def events(self):
        return [(e["subject"], e["kind"]) for e in Events(self.config.state_dir, "guest").read()]

    def _finish_a_job(self):
        work, outcome = self.pick(self._jobs)
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    def _submit(self, work):
        self._jobs.append((work, outcome := Future()))
        return outcome

    def _call(self, task, timeout, function, *arguments):
        self.step(task.split()[0])
        return function(*arguments)

    def _run_hook(self, argv, *_, grace, is_hook):
        """A hook is `stop PATH` or `start PATH`."""
        which, path = argv
        self.step(f"before {which}")
        if top := self.top(path):
            top.busy = which == "start"
        self.step(f"after {which}")
        return child.Result(0, "")


@pytest.fixture
def guest(tmp_path, monkeypatch):
    guest = Guest(tmp_path, monkeypatch)
    yield guest
    guest.kill()
    assert guest.harm == []


@pytest.fixture
def disk(guest):
    disk = guest.serve("data", "192.0.2.1")
    guest.want("data", "192.0.2.1")
    guest.run()
    return disk


@pytest.fixture
def cache(monkeypatch):
    """What the kernel remembers of closed files, by handle. It has forgotten none."""
    cached = {}

    def recall(_, mount, files, folders):
        asked = (each for each in (*files, *folders) if each.handle in cached)
        return {each: cached[each.handle]._replace(path=each.path) for each in asked}

    monkeypatch.setattr(Kernel, "recall", recall)
    monkeypatch.setattr(Kernel, "has_forgotten", lambda _: False)
    return cached
