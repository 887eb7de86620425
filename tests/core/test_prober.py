"""When the servers are asked, on a clock that the test moves."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from guestinit.model import Finding, Mount, Question, Verdict
from guestinit.plan.health import Event, Health, State
from guestinit.runtime.jobs import Jobs
from guestinit.volumes import prober as prober_module
from guestinit.volumes.prober import Prober

FIRST, SECOND = "192.0.2.1", "192.0.2.2"


class Watch:
    """Two mounts, each on a server of its own."""

    def __init__(self, monkeypatch):
        self.now, self.silent, self.slow = 100, set(), set()
        self._answered = threading.Semaphore(0)
        self._asked = []
        monkeypatch.setattr(prober_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(Prober, "_probe", self._probe)
        memory = SimpleNamespace(identity=lambda _: None)
        brand = SimpleNamespace(reaching=lambda *_: nullcontext(), relay=None)
        brand.insight = SimpleNamespace(stalls=True, evidence=lambda *_: {})
        self.jobs = Jobs(self._answered.release)
        self.prober = Prober(brand, memory, self.jobs, None, lambda *_: None)
        mounts = [Mount(f"/mnt/{each}", "/data", each, "0:50") for each in (FIRST, SECOND)]
        self.prober.pursue([Question(m.address, 2049, "", "/data", (3,), m) for m in mounts])

    def _probe(self, line, _server, questions, _evidence, _timeout):
        self.now += line.address in self.slow
        self._asked.append(line.address)
        verdict = Verdict.SILENT if line.address in self.silent else Verdict.SAME
        return dict.fromkeys(questions, Finding(verdict))

    def asked_at(self, now):
        self.now, self._asked = now, []
        self.prober.ask()
        self.threads = len(self.jobs.running("probe"))
        while self.jobs.running("probe"):
            assert self._answered.acquire(timeout=30)
            self.jobs.collect()
        return sorted(self._asked)


@pytest.fixture
def watch(monkeypatch):
    watch = Watch(monkeypatch)
    assert watch.asked_at(100) == [FIRST, SECOND]
    return watch


def test_a_slow_server_is_no_reason_to_ask_the_others(watch):
    watch.prober.hurry_the_stalled({f"/mnt/{FIRST}"})
    assert [watch.asked_at(now) for now in (102, 103, 110)] == [[FIRST], [], [FIRST, SECOND]]


def test_a_new_silence_has_the_others_asked_once(watch):
    watch.silent.add(FIRST)
    watch.prober.hurry_the_stalled({f"/mnt/{FIRST}"})
    asked = [watch.asked_at(now) for now in (102, 102.1, 104, 106)]
    assert asked == [[FIRST], [SECOND], [FIRST], [FIRST]]


def test_a_slow_server_holds_up_no_other_routine_probe(watch):
    watch.slow.add(FIRST)
    assert (watch.asked_at(110), watch.threads) == ([FIRST, SECOND], 2)


def test_an_address_is_suspect_then_down_and_then_healthy_again(watch):
    watch.silent.add(FIRST)
    watch.now = 101
    watch.prober.doubt({FIRST})
    assert watch.prober.health(FIRST) == (State.SUSPECT, 101)
    watch.asked_at(101.1)
    watch.asked_at(105)
    assert watch.prober.health(FIRST) == (State.DOWN, 101.1)
    watch.silent.clear()
    watch.asked_at(107)
    assert watch.prober.health(FIRST) == (State.HEALTHY, 107)


def test_only_silence_settles_a_doubt_that_came_after_the_probe_began():
    suspect = Health(State.SUSPECT, 101)
    after = [suspect.after(e, 100).state for e in (Event.ANSWER, Event.WRONG_ANSWER, Event.SILENCE)]
    assert after == [State.SUSPECT, State.SUSPECT, State.DOWN]
