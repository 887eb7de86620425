"""Child processes end by their deadline, and carry nothing of ours with them."""

import os
import sys
import time

import pytest

from guestinit.errors import GuestinitError, HungError
from guestinit.runtime import child
from guestinit.volumes.mountpoints import follow


def test_a_call_returns_its_value_or_raises_its_error(tmp_path):
    assert child.call("asking", 30, os.getpid) not in (None, os.getpid())
    with pytest.raises(FileNotFoundError):
        child.call("looking", 30, os.stat, tmp_path / "missing")


def test_a_call_holds_none_of_our_descriptors(tmp_path):
    with open(tmp_path / "lock", "w") as file, pytest.raises(OSError, match="Bad file"):
        child.call("peeking", 30, os.fstat, file.fileno())


def test_a_child_past_its_deadline_is_killed():
    with pytest.raises(HungError, match="dozing did not finish"):
        child.call("dozing", 0.05, time.sleep, 600)
    with pytest.raises(HungError, match="sleep 600 did not finish"):
        child.run(["sleep", "600"], 0.05)


def test_a_child_that_cannot_be_killed_gets_no_successor_until_it_has_gone(monkeypatch):
    with monkeypatch.context() as deaf:
        deaf.setattr(os, "kill", lambda *_: None)
        deaf.setattr(os, "killpg", lambda *_: None)
        with pytest.raises(HungError):
            child.run(["sleep", "3"], 0.05, "mounting")
    with pytest.raises(HungError, match="still stuck"):
        child.run(["true"], 30, "mounting")
    time.sleep(3.5)
    assert child.run(["true"], 30, "mounting").status == 0


def test_a_service_that_a_hook_starts_does_not_hold_the_hook_up():
    result = child.run(["sh", "-c", "sleep 600 & echo $!; exit 4"], 60)
    os.kill(int(result.output), 9)
    assert result.status == 4


def test_a_missing_program_is_named():
    with pytest.raises(GuestinitError, match="cannot run no-such-program"):
        child.run(["no-such-program"], 5)


def test_symlinks_are_followed_but_never_on_a_remote_mount(tmp_path):
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/link").symlink_to("/etc")
    (tmp_path / "short").symlink_to("remote/../remote")
    (tmp_path / "loop").symlink_to("loop")
    assert follow(f"{tmp_path}/short/link/x", set())[0] == "/etc/x"
    assert (
        follow(f"{tmp_path}/short/link/x", {f"{tmp_path}/remote"})[0] == f"{tmp_path}/remote/link/x"
    )
    assert follow(f"{tmp_path}/loop/x", set())[0] == f"{tmp_path}/loop/x"


INTERRUPTED = """
import os, signal, sys
from guestinit.runtime import child
signal.signal(signal.{name}, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.{name}))
try:
    child.call("nothing", 60, int)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_during_the_fork_is_not_lost(name):
    assert child.run([sys.executable, "-c", INTERRUPTED.format(name=name)], 60) == (130, "")
