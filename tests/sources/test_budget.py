"""At most `burst + T / refill` fetches in any T seconds, and nobody starves."""

import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.ledger import Ledger

DEFAULT = Limit(20, 30)
LOOKER = """
import pickle, sys, time
from guestinit.sources.gather import Caller
from tests.sources.rig import LoneSources
arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
for _ in range(25):
    sources = LoneSources(*arguments, Caller[sys.argv[2]])
    while sources.busy():
        sources.poll({})
        time.sleep(0.002)
"""


class Guest:
    """Each draw is by a new process, on a virtual clock."""

    def __init__(self, folder, limit=DEFAULT):
        self.config = Config(state_dir=folder / "state", run_dir=folder / "run")
        self.limit = limit
        self.now = self.booted = 0.0
        self.boots = 0
        self.host_uptime = 0  # what the monotonic clock read at boot

    def reboot(self, host_uptime=0):
        self.boots, self.booted, self.host_uptime = self.boots + 1, self.now, host_uptime

    def clock(self):
        return self.now - self.booted + self.host_uptime

    def ledger(self):
        machine = Machine("guest", str(self.boots), self.host_uptime)
        return Ledger("test", self.limit, self.config, machine, durable=False, clock=self.clock)

    def draws(self, purpose, tries=1):
        return sum(self.ledger().draw(purpose) == 0 for _ in range(tries))


STEPS = st.one_of(
    st.tuples(st.just("draw"), st.sampled_from(Purpose)),
    st.tuples(st.just("sleep"), st.sampled_from([0.1, 1, 7, 29.9, 30, 200])),
    st.tuples(st.just("reboot"), st.sampled_from([0, 5, 1e6])),
)


@settings(max_examples=60)
@given(st.integers(1, 8), st.sampled_from([1, 30]), st.lists(STEPS, min_size=20, max_size=60))
def test_the_bound_holds_over_any_interleaving(burst, refill, steps):
    fetches = []
    with tempfile.TemporaryDirectory() as folder:
        guest = Guest(Path(folder), Limit(burst, refill))
        for step, argument in steps:
            if step == "draw":
                fetches += [guest.now] * guest.draws(argument, tries=3)
            elif step == "sleep":
                guest.now += argument
            else:
                guest.reboot(argument)
    for first, start in enumerate(fetches):
        for count, end in enumerate(fetches[first:], 1):
            assert count <= burst + (end - start) / refill + 1e-6


@pytest.mark.parametrize(
    ("purpose", "share"),
    [(Purpose.COMMAND, 10), (Purpose.ROUTINE, 10), (Purpose.RECOVERY, 18), (Purpose.BOOT, 20)],
)
def test_each_purpose_has_its_share_of_a_full_bucket(tmp_path, purpose, share):
    assert Guest(tmp_path).draws(purpose, 30) == share


@pytest.mark.parametrize("purpose", Purpose)
@pytest.mark.parametrize("burst", [1, 2, 3])
def test_the_smallest_buckets_serve_everybody(tmp_path, purpose, burst):
    guest = Guest(tmp_path, Limit(burst, 30))
    guest.draws(Purpose.BOOT, 3)
    guest.now += guest.ledger().wait(purpose)
    assert guest.draws(purpose) == 1


def test_a_loop_of_commands_leaves_plenty_for_recovery(tmp_path):
    guest = Guest(tmp_path)
    guest.draws(Purpose.COMMAND, 30)
    for _ in range(20):
        guest.now += 30
        assert guest.draws(Purpose.COMMAND, 3) == 1
    assert guest.draws(Purpose.RECOVERY, 30) == 8


def test_endless_recovery_leaves_a_command_and_a_boot_theirs(tmp_path):
    guest = Guest(tmp_path)
    for _ in range(200):
        guest.now += 10
        guest.draws(Purpose.RECOVERY)
    assert guest.draws(Purpose.COMMAND, 3) == 1
    guest.reboot()
    assert guest.draws(Purpose.BOOT) == 1


def test_short_boots_add_up_to_a_fetch(tmp_path):
    guest = Guest(tmp_path)
    guest.draws(Purpose.BOOT, 20)
    fetches = 0
    for _ in range(12):
        guest.reboot(host_uptime=1e6)
        guest.now += 5
        fetches += guest.draws(Purpose.BOOT)
    assert fetches == 2


def test_the_wall_clock_is_never_read(rig, monkeypatch):
    rig.configure("metadata", burst=2)
    for days in (0, 1, -1, 2):
        monkeypatch.setattr(time, "time", lambda days=days: 1e9 + days * 86400)
        rig.look()
    assert rig.fetches == 1


@pytest.mark.parametrize("purpose", Purpose)
@pytest.mark.parametrize("content", ["", '{"format": 1, "owner": "budget", "machine": "guest"}'])
def test_an_unreadable_bucket_gives_anybody_one_fetch(tmp_path, purpose, content):
    guest = Guest(tmp_path)
    guest.draws(Purpose.BOOT)
    (tmp_path / "state" / "test.budget").write_text(content)
    assert (guest.draws(purpose, 5), guest.draws(Purpose.BOOT)) == (1, 0)


@pytest.mark.parametrize("purpose", Purpose)
def test_a_crash_loop_with_no_state_folder_is_still_bound(tmp_path, purpose):
    (tmp_path / "state").touch()
    guest = Guest(tmp_path)
    assert guest.draws(purpose, 30) == 1
    guest.now += 90
    assert guest.draws(Purpose.BOOT, 30) == 3


def test_a_disk_that_fills_up_does_not_freeze_a_full_bucket(tmp_path, monkeypatch):
    guest = Guest(tmp_path)
    guest.draws(Purpose.BOOT)
    replace = Path.replace

    def full_disk(path, target):
        if target.parent.name == "state":
            raise OSError(28, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", full_disk)
    assert guest.draws(Purpose.BOOT, 30) == 1


def test_a_process_that_can_write_nowhere_keeps_count_itself(tmp_path):
    (tmp_path / "state").touch()
    (tmp_path / "run").touch()
    ledger = Guest(tmp_path).ledger()
    assert [ledger.draw(Purpose.BOOT) for _ in range(3)] == [0, 30, 30]


@pytest.mark.parametrize(("caller", "share"), [("COMMAND", 10), ("BOOT", 20)])
def test_parallel_processes_spend_one_budget(rig, caller, share):
    arguments = pickle.dumps((rig.config, rig.machine, rig.transport)).hex()
    lookers = [
        subprocess.Popen([sys.executable, "-c", LOOKER, arguments, caller]) for _ in range(6)
    ]
    assert [looker.wait() for looker in lookers] == [0] * 6
    assert rig.fetches == share
