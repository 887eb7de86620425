"""The daemon when things go wrong around it."""

import itertools
import json
import os
import signal
import socket
import stat
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from guestinit.agent import control, daemon, publish
from guestinit.errors import GuestinitError
from guestinit.runtime import child, jobs
from tests.agent.world import Kernel
from tests.lab.waiting import wait_until

A = "192.0.2.1"


@pytest.fixture
def serve(guest, monkeypatch):
    """Runs the daemon's own loop until `each_rest` puts a signal in the set that it is given."""
    notes, signals = [], set()
    monkeypatch.setattr(daemon, "_notify", notes.append)
    monkeypatch.setattr(daemon.signal, "set_wakeup_fd", lambda *_, **__: None)
    monkeypatch.setattr(daemon.brands, "load", guest.brand)

    def serve(load, each_rest):
        lock = control.lock(guest.config.run_dir)
        running = daemon.Daemon(load, guest.config, lock, signals)

        def rest(*_):
            guest.now += 1
            guest.finish_jobs()
            each_rest(running, signals)

        monkeypatch.setattr(daemon.time, "sleep", rest)
        monkeypatch.setattr(running._agent, "wait", rest)
        running.serve()

    serve.notes = notes
    with tempfile.TemporaryDirectory() as short:  # enough for a socket
        guest.config = guest.config._replace(run_dir=Path(short))
        yield serve


def published(guest):
    return json.loads((guest.config.run_dir / "status.json").read_text())


def test_when_every_pass_fails_it_says_so_answers_commands_and_ends(guest, serve, monkeypatch):
    monkeypatch.setattr(daemon.Agent, "step", lambda _: 1 / 0)
    health, clients = [], []

    def each_rest(*_):
        health.append(published(guest)["health"])
        clients.append(client := socket.socket(socket.AF_UNIX))
        client.connect(str(guest.config.run_dir / "control/sock"))
        client.sendall(b'{"command": "refresh", "timeout": 600}\n')

    with pytest.raises(GuestinitError, match="passes in a row"):
        serve(lambda: guest.config, each_rest)
    assert (set(health), serve.notes) == ({"degraded"}, [])
    assert all(b"ZeroDivisionError" in client.recv(4096) for client in clients[:-1])
    for client in clients:
        client.close()


def test_a_pause_outlasts_damage_to_its_file_and_the_socket_is_in_a_private_folder(guest, serve):
    guest.config = guest.config._replace(paused=frozenset({"data"}), pins={"data": A})
    damaged = guest.config._replace(paused=frozenset("*"), pins={}, overrides_error="damaged")
    seen = []

    def each_rest(running, signals):
        seen.append(running._agent.config)
        signals.update({1: [signal.SIGHUP], 4: [signal.SIGTERM]}.get(len(seen), ()))

    serve(lambda: damaged, each_rest)
    assert seen[-1] == guest.config._replace(overrides_error="damaged")
    assert (published(guest)["health"], serve.notes) == ("degraded", ["WATCHDOG=1"])
    folder = (guest.config.run_dir / "control/sock").parent
    assert (folder != guest.config.run_dir, stat.S_IMODE(folder.stat().st_mode)) == (True, 0o700)


def test_a_metrics_file_on_a_dead_volume_holds_nothing_up(guest, monkeypatch):
    guest.config = guest.config._replace(metrics_file=guest.folder / "guestinit.prom")
    submit, writes = jobs.submit, []

    def never_write(work):
        if getattr(work, "func", None) is not publish.write_atomically:
            return submit(work)
        writes.append(work)
        return jobs.Future()

    monkeypatch.setattr(jobs, "submit", never_write)
    guest.serve("data", A)
    guest.want("data", A)
    assert (guest.run(60), len(writes)) == (["mount"], 1)
    assert "does not answer" in guest.status()["problems"][0]["message"]


def test_a_loop_that_cannot_even_wait_ends_too(guest, serve, monkeypatch):
    def each_rest(*_):
        if next(turns) % 2 == 0:  # the other is the pause after a failure
            raise OSError("poll failed")

    turns = itertools.count()
    with pytest.raises(GuestinitError, match="passes in a row"):
        serve(lambda: guest.config, each_rest)
    assert serve.notes == []


def test_the_loop_itself_neither_reads_the_mount_table_nor_syncs_a_file(guest, monkeypatch):
    guest.serve("data", A)
    guest.want("data", A)
    step, observe, is_stepping = daemon.Agent.step, Kernel.observe, []

    def watched(agent):
        is_stepping.append(True)
        return (step(agent), is_stepping.clear())[0]

    monkeypatch.setattr(daemon.Agent, "step", watched)
    monkeypatch.setattr(Kernel, "observe", lambda self: 1 / 0 if is_stepping else observe(self))
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    assert guest.run(90) == ["mount"]


def test_at_exit_a_hook_may_finish_within_its_limit_and_nothing_else_may(tmp_path):
    def start(name, seconds, grace):
        script = f"touch {tmp_path}/{name}; sleep {seconds}"
        outcome = jobs.submit(lambda: child.run(["sh", "-c", script], 600, grace=grace))
        wait_until(lambda: os.path.exists(tmp_path / name))
        return outcome

    outcomes = [start("mount", 600, 0), start("endless", 600, 0.1), start("hook", 0.5, 60)]
    time.sleep(0.1)
    child.kill_all()
    assert [outcome.result(60).status for outcome in outcomes] == [-9, -9, 0]


@pytest.mark.parametrize(("cost", "interval"), [(0, 0), (0.03, 0.6), (8, 1)])
def test_counters_that_are_slow_to_read_are_read_less_often(guest, monkeypatch, cost, interval):
    guest.turn()
    monkeypatch.setattr(daemon.time, "thread_time", iter([0, cost]).__next__)
    guest.agent.brand.stalls = SimpleNamespace(
        tallies={}, look=set, unheard=lambda _: (), interval=lambda: 0.25
    )
    guest.agent._notice_stalls(0)
    assert guest.agent._counters_due == pytest.approx(interval)
