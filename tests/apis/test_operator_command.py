import contextlib
import json
import math
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.standins.http_service import refusal

COMMAND = [sys.executable, "-c", "from guestinit.cli import main; main()", "operator", "sync"]


@pytest.fixture
def start(dc):
    started = []

    def start(*arguments, urls=True, stderr=subprocess.PIPE):
        given = {"GUESTINIT_VOLAPI_URL": dc.volapi.url, "GUESTINIT_VMAPI_URL": dc.vmapi.url}
        process = subprocess.Popen(
            [*COMMAND, *arguments],
            env={"TERM": "xterm", **(given if urls else {})},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_dry_run_then_sync_then_nothing(dc, start):
    vm = dc.provision()
    dc.move()
    change = f"  data in sdc:volumes: {dc.OLD} -> {dc.NEW}\n"
    assert finish(start("--dry-run")) == (
        3,
        f"{vm} planned\n{change}Guests: 1 checked, 1 planned. Dry run: nothing was written.\n",
        "",
    )
    urls = ["--volapi", f" {dc.volapi.url.upper()}/ ", "--vmapi", dc.vmapi.url]
    assert finish(start(*urls, "--vm", f" {vm.upper()} ", urls=False)) == (
        0,
        f"{vm} updated\n{change}Guests: 1 checked, 1 updated.\n",
        "",
    )
    assert finish(start()) == (0, "Guests: 1 checked, none to update.\n", "")


def test_the_urls_have_no_default(start):
    code, _, err = finish(start(urls=False))
    assert (code, "Missing option '--volapi'" in err) == (2, True)


@pytest.mark.parametrize(
    "arguments",
    ["--vm web0", "--vm=", "--rate 0", "--interval nan", "--interval 0", "--vmapi u:secret@host"],
)
def test_bad_usage_makes_no_request(dc, start, arguments):
    code, _, err = finish(start(*arguments.split()))
    assert (code, "Invalid value" in err, "secret" in err) == (2, True, False)
    assert not dc.volapi.requests + dc.vmapi.requests


def test_a_failed_pass_exits_1_and_still_prints_json(dc, start):
    dc.volapi.script.append(refusal(409, "ValidationError", "no"))
    code, out, err = finish(start("--json"))
    cause = f"VOLAPI at {dc.volapi.url}: HTTP 409 ValidationError: no"
    assert (code, json.loads(out)["error"], err) == (1, cause, f"guestinit: {cause}\n")


def test_a_tenants_value_needs_attention_and_cannot_steer_the_terminal(dc, start):
    dc.kvm('[{"name": "\x1b[2J\ud800"}]')
    code, out, err = finish(start("--owner-key"))
    assert (code, err) == (3, "")
    assert r'guestinit:volumes[0]: name "\x1b[2J\ud800"' in out


def test_requests_are_paced(dc, start):
    dc.provision()
    dc.move()
    began = time.monotonic()
    assert finish(start("--rate", "3"))[0] == 0
    requests = dc.volapi.requests + dc.vmapi.requests
    assert requests[-1].at - began >= (len(requests) - 1) / 3


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_pass_is_finished_by_the_next_with_no_second_job(dc, start, stop):
    guests = [dc.provision() for _ in range(3)]
    dc.move()
    dc.vmapi.job_polls = math.inf
    first = start("--parallel", "1", "--json")
    until(lambda: any(job["execution"] == "running" for job in list(dc.vmapi.jobs.values())))
    first.send_signal(stop)
    code, out, _ = finish(first)
    if stop == signal.SIGTERM:
        states = [update["state"] for update in json.loads(out)["updates"]]
        assert (code, states) == (130, ["submitted", "planned", "planned"])

    dc.vmapi.job_polls = 1
    assert finish(start("--rate", "100"))[0] == 0
    assert [dc.internal(vm)["sdc:volumes"] for vm in guests] == [dc.listing(dc.NEW)] * 3
    assert len(dc.vmapi.writes) == 3


def test_the_service_outlives_an_error_follows_a_move_and_logs_each_thing_once(dc, start):
    vm, broken = dc.provision(), dc.kvm("{")
    dc.volapi.script.append(refusal(404, "ResourceNotFound", "no"))
    service = start("--interval", "1", "--owner-key", "--json", "--rate", "100")
    passes = map(json.loads, service.stdout)
    assert next(passes)["error"]
    assert next(passes)["updates"] == []
    dc.move()
    assert next(each for each in passes if each["updates"])["updates"][0]["state"] == "updated"
    assert next(passes)["updates"] == []
    service.terminate()
    code, _, log = finish(service)
    assert (code, len(log.splitlines())) == (0, 4)
    assert [log.count(word) for word in ("HTTP 404", "recovered", broken, vm)] == [1, 1, 1, 1]


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_clean(dc, start):
    dc.provision(), dc.provision()
    dc.move()
    screen, terminal = pty.openpty()
    process = start("--json", "--rate", "100", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert json.loads(finish(process)[1])["checked"] == 2
    assert b"Updating" in shown
    assert b"2/2" in shown
