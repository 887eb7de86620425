"""Child processes end by their deadline, and carry nothing of ours with them."""

import os
import sys
import time

import pytest

from guestinit.errors import GuestinitError, HungError
from guestinit.runtime import child
from guestinit.runtime.folders import follow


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


@pytest.fixture(params=["binary", "script", "hook"])
def shell(request, tmp_path):
    """Runs shell commands, in each of the ways that a program is started."""
    script = tmp_path / "script"
    script.write_text('#!/bin/sh\neval "$2"\n')
    script.chmod(0o755)
    program = str(script) if request.param == "script" else "sh"
    return lambda code: child.run([program, "-c", code], 60, is_hook=request.param == "hook")


def test_a_program_has_no_input_and_both_its_outputs_are_kept(shell):
    assert shell("cat; echo out; echo error >&2; exit 3") == (3, "out\nerror")
    assert shell("kill -TERM $$").status == -15


def test_a_program_has_neither_our_descriptors_nor_our_deafness_to_signals(shell, tmp_path):
    with open(tmp_path / "lock", "w") as file:
        os.set_inheritable(file.fileno(), True)
        assert file.name not in shell("ls -l /proc/$$/fd").output
    assert shell("kill -PIPE $$").status == -13


def test_a_program_that_cannot_be_started_says_why(tmp_path):
    (tmp_path / "text").touch()
    with pytest.raises(GuestinitError, match=r"cannot run \S+text: Permission denied"):
        child.run([f"{tmp_path}/text"], 60)
    with pytest.raises(GuestinitError, match="cannot run no-such-hook: No such file"):
        child.run(["no-such-hook"], 60, is_hook=True)


def test_the_deadline_covers_a_programs_start():
    with pytest.raises(HungError, match="true did not finish"):
        child.run(["true"], 0.05, before=lambda: time.sleep(600))


def test_a_new_interpreter_takes_an_argument_of_any_size():
    assert child.call_fresh("counting", 60, "builtins:len", bytes(1 << 20)) == 1 << 20
