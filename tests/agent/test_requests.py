"""A request ends with its command, however that ends."""

import json
import select
import socket
import tempfile
from pathlib import Path

import pytest

from guestinit.agent import control, daemon
from guestinit.errors import GuestinitError

A = "192.0.2.1"


class Running:
    """The daemon, a turn at a time. A job whose kind is in `held` does not end."""

    def __init__(self, guest):
        self.guest, self.held, self.clients = guest, set(), []
        self.lock = control.lock(guest.config.run_dir)
        self.daemon = daemon.Daemon(lambda: guest.config, guest.config, self.lock, set())
        self.agent = self.daemon._agent
        start, self._late = self.agent.jobs.start, []

        def holding(kind, *rest):
            start(kind, *rest)
            if kind in self.held and guest._jobs:
                self._late.append(guest._jobs.pop())

        self.agent.jobs.start = holding
        self.turns()

    def turns(self, count=40):
        for _ in range(count):
            self.daemon._turn()
            self.guest.finish_jobs()
            self.guest.now += 0.25

    def release(self):
        self.held.clear()
        self.guest._jobs.extend(self._late)
        self._late.clear()
        self.turns()

    def send(self, command, **fields):
        self.clients.append(client := socket.socket(socket.AF_UNIX))
        client.connect(self.daemon._listener._socket.getsockname())
        client.sendall(json.dumps({"command": command, "timeout": 60, **fields}).encode() + b"\n")
        return client

    def remount(self, force=True):
        return self.send("remount", volume="data", force=force)


def answer(client):
    assert select.select([client], [], [], 0)[0], "the command has not been answered"
    with client.makefile("rb") as stream:
        return json.load(stream)


@pytest.fixture
def running(guest, monkeypatch):
    """With one volume, which is in use."""
    monkeypatch.setattr(daemon.brands, "load", guest.brand)
    guest.serve("data", A)
    guest.want("data", A)
    with tempfile.TemporaryDirectory() as short:  # enough for a socket
        guest.config = guest.config._replace(run_dir=Path(short))
        running = Running(guest)
        guest.mounts[0].busy = True
        yield running
        for each in (*running.clients, running.daemon._listener, running.agent):
            each.close()
        running.lock.release()


def interrupt(running, client):
    client.close()  # as the kernel does for a command that is killed


def time_out(running, client):
    running.guest.now += 61
    running.turns(1)
    assert "cannot remount data" in answer(client)["error"]


def pause(running, client):
    running.guest.config = running.guest.config._replace(paused=frozenset({"data"}))
    running.send("reload")
    running.turns(1)
    assert "paused" in answer(client)["error"]


def fail_a_pass(running, client):
    running.daemon._report_failure(OSError("no more descriptors"))
    assert "a pass failed" in answer(client)["error"]


ENDINGS = [interrupt, time_out, pause, fail_a_pass]


@pytest.mark.parametrize("paused", [frozenset(), frozenset({"data"})])
def test_a_command_that_waits_gets_its_remount(guest, running, paused):
    guest.config = guest.config._replace(paused=paused)
    (old,), client = guest.mounts, running.remount()
    running.turns()
    assert "error" not in answer(client) and len(guest.mounts) == 1 and guest.mounts != [old]


@pytest.mark.parametrize("end", ENDINGS)
@pytest.mark.parametrize("held", ["observe", "probe", "action"])
def test_nothing_is_forced_for_a_command_that_has_ended(guest, running, held, end):
    (old,), client = guest.mounts, running.remount()
    running.held.add(held)
    running.turns(8)
    assert guest.mounts == [old]
    end(running, client)
    running.turns(1)
    running.release()
    assert (guest.mounts, running.agent.remounts) == ([old], {})


@pytest.mark.parametrize("end", ENDINGS)
def test_nor_if_it_ends_while_a_clean_unmount_is_being_tried(guest, running, end):
    def during(step):
        if step == "before unmount":
            guest.fault = lambda _: None
            end(running, client)
            running.turns(1)

    (old,), client, guest.fault = guest.mounts, running.remount(), during
    running.turns()
    assert "before unmount" in guest.steps and guest.mounts == [old]


def test_nor_for_one_that_was_killed_before_the_daemon_read_it(guest, running):
    (old,) = guest.mounts
    running.remount().close()
    running.turns()
    assert guest.mounts == [old]


def test_the_daemon_wakes_when_a_command_ends(running, monkeypatch):
    running.held.add("action")
    client = running.remount()
    running.turns(8)
    ready = []
    monkeypatch.setattr(
        running.agent, "wait", lambda _, readers: ready.append(select.select(readers, [], [], 0)[0])
    )
    running.daemon._rest()
    client.close()
    running.daemon._rest()
    assert [*map(len, ready)] == [0, 1]


def test_a_later_command_inherits_neither_the_force_nor_the_outcome(guest, running):
    running.held.add("action")
    (old,), forcing = guest.mounts, running.remount()
    running.turns(8)
    gentle = running.remount(force=False)
    forcing.close()
    running.turns(8)
    running.release()
    assert guest.mounts == [old] and "in use by app" in answer(gentle)["error"]


def test_a_command_that_ends_takes_no_other_commands_request_with_it(guest, running):
    running.held.add("probe")
    (old,), first = guest.mounts, running.remount(force=False)
    running.turns(8)
    second = running.remount()
    running.turns(8)
    first.close()
    running.release()
    assert "error" not in answer(second) and guest.mounts != [old]


@pytest.mark.parametrize("has_daemon", [True, False])
def test_nothing_is_forced_by_a_process_that_is_ending(guest, running, has_daemon, monkeypatch):
    running.held.add("action")
    (old,), _ = guest.mounts, running.remount()
    running.turns(8)
    if has_daemon:
        monkeypatch.setattr(daemon.signal, "set_wakeup_fd", lambda *_, **__: None)
        running.daemon._signals.add(daemon.signal.SIGTERM)
        running.daemon.serve()
    else:
        running.agent.close()  # as a command does that acts by itself
    ((work, _),) = running._late
    with pytest.raises(GuestinitError, match="has ended"):
        work()
    assert guest.mounts == [old]
