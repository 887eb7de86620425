"""When the servers are asked, on a clock that the test moves."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from guestinit.model import Finding, Mount, Question, Verdict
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
        brand = SimpleNamespace(probes_often=False, reaching=lambda *_: nullcontext())
        brand.evidence = lambda *_: {}
        self.jobs = Jobs(self._answered.release)
        self.prober = Prober(brand, memory, self.jobs, None, list)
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


def test_routine_probes_share_a_thread_until_a_server_is_slow(watch):
    assert (watch.asked_at(110), watch.threads) == ([FIRST, SECOND], 1)
    watch.slow.add(FIRST)
    assert [watch.asked_at(now) for now in (120, 121)] == [[FIRST], [SECOND]]
    assert (watch.asked_at(130), watch.threads) == ([FIRST, SECOND], 2)
