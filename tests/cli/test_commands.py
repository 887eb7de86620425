import json
import os
import signal
import subprocess
import sys

import pytest

from guestinit import __version__, cli
from guestinit.status import published
from tests.cli.schemas import validate

NOT_ROOT = ["unshare", "--user"]


def states(report):
    return {volume["name"]: volume["state"] for volume in report["volumes"]}


def test_a_guest_with_no_volumes_is_well(guest):
    for line in ("boot", "refresh", "status", "plan", "wait", "events", "shutdown"):
        guest.run(line)
    assert guest.run("--version").stdout == f"guestinit {__version__}\n"


def test_every_json_output_is_exactly_what_its_schema_describes(guest):
    guest.publish(guest.volume("data"), guest.volume("named", "nfs.example.test"), {"name": "bad"})
    validate("volumes", json.loads(guest.metadata.values["guestinit:volumes"]), exact=True)
    validate("status", guest.json("status", None), exact=True)
    validate("status", guest.json("refresh", 3), exact=True)
    validate("status", guest.json("status", 3), exact=True)
    validate("plan", guest.json("plan", 3), exact=True)
    validate("doctor", guest.json("doctor", 3), exact=True)
    for name in ("data", "bad"):
        validate("explain", guest.json(f"explain {name}", 3), exact=True)
    guest.run("pause data")
    assert validate("events", guest.json("events"), exact=True)["events"]


def test_status_gives_reasons_and_next_steps_without_a_request(guest):
    guest.publish(guest.volume("data"), guest.volume("bad", mountpoint="/etc"))
    guest.run("refresh", 3)
    requests = len(guest.metadata.requests)
    shown = guest.run("status", 3).stdout
    assert len(guest.metadata.requests) == requests
    header, *rows = shown.split("\n\n")[0].splitlines()
    assert all(
        row[header.index("STATE") - 1 :].startswith((" waiting", " blocked", " invalid"))
        for row in rows
    )
    assert shown.count("mountpoint /etc is a system directory") == 1
    assert shown.count("  next: ") == len(rows) == 2
    assert "The daemon is not running" in shown


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_sees_the_same_status_and_events(guest):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    if subprocess.run([*nobody, sys.executable, "-c", "import guestinit.cli"]).returncode:
        pytest.skip("the checkout is closed to other users")
    guest.publish(guest.volume("data"))
    guest.run("refresh", 3, umask=0o077)
    guest.run("pin data 192.0.2.9", expect=3, umask=0o077)
    report = json.loads(guest.run("status --json", 3, under=nobody).stdout)
    assert report["volumes"] == guest.json("status", 3)["volumes"] != []
    assert "data: pinned" in guest.run("events", under=nobody).stdout


def test_colour_and_progress_appear_on_a_terminal_only(guest):
    guest.publish(guest.volume("bad", mountpoint="/etc"))
    shown = guest.on_terminal("refresh")
    assert "looking for changes" in shown
    assert "\r\x1b[KVOLUME" in shown and "\x1b[31minvalid" in shown
    assert "\x1b" not in guest.on_terminal("status", NO_COLOR="1")
    assert "\x1b" not in guest.on_terminal("refresh", TERM="dumb")
    assert "looking for changes" not in guest.run("refresh", 3).stderr


def test_metadata_cannot_steer_a_terminal(guest):
    evil = "\x1b]0;x\x07"
    guest.publish(guest.volume("a", mountpoint=f"/{evil}", **{evil: evil}), {"name": evil})
    for line in ("refresh", "plan", "explain a", "doctor", "wait a --timeout 0"):
        done = guest.run(line, 3)
        assert r"\x1b]0;x\x07" in done.stdout + done.stderr


def test_plan_and_explain_show_the_merged_volume_and_each_source(guest):
    guest.metadata.values["sdc:volumes"] = json.dumps([guest.volume("data", mode="ro")])
    guest.publish({"name": "data", "nfsvolume": "198.51.100.9:/data/"})
    assert "198.51.100.9:/data  " in guest.run("plan", None).stdout
    shown = guest.run("explain data", 3).stdout
    assert shown.index("sdc:volumes") < shown.index("guestinit:volumes") < shown.index("Candidates")
    assert "passed over" in shown and "Next: " in shown


def test_wait_gives_up_with_what_is_missing(guest):
    guest.publish(guest.volume("data"))
    assert "nothing has looked" in guest.run("wait --timeout 0", 3).stderr
    guest.run("refresh", 3)
    assert "\ndata is " in guest.run("wait --timeout 0.3", 3).stderr
    assert "did you mean data" in guest.run("wait dtaa --timeout 0", 3).stderr


def test_wait_does_not_take_unread_metadata_for_an_empty_list(guest):
    guest.metadata.failure = True
    guest.run("refresh", 3)
    assert "metadata is unread" in guest.run("wait --timeout 0", 3).stderr


def test_pauses_and_pins_reach_a_running_daemon_and_the_history(guest):
    guest.publish(guest.volume("data"), guest.volume("logs"))
    with (
        guest.started("run"),
        guest.started("events -f --json", stdout=subprocess.PIPE) as follower,
    ):
        guest.status_when(lambda report: report["daemon"] and report["volumes"])
        guest.run("pause")
        assert states(guest.json("status", 3)) == {"data": "paused", "logs": "paused"}
        guest.run("resume data")
        assert [n for n, s in states(guest.json("status", 3)).items() if s == "paused"] == ["logs"]
        assert "192.0.2.99 (no-route)" in guest.run("pin data 192.0.2.99", expect=3).stdout
        assert guest.json("status", 3)["volumes"][0]["origin"] == "pin"
        guest.run("unpin data")
        assert guest.json("status", 3)["volumes"][0]["origin"] == "guestinit:volumes"
        kinds = (json.loads(line)["kind"] for line in follower.stdout)
        asked = (kind for kind in kinds if kind not in ("blocked", "unreachable"))
        assert [next(asked) for _ in range(4)] == ["paused", "resumed", "pinned", "unpinned"]


def test_a_bad_file_at_sighup_keeps_the_old_configuration_and_says_why(guest):
    guest.publish(guest.volume("data"))
    good = guest.config.read_text()
    with guest.started("run", stderr=subprocess.PIPE) as daemon:
        guest.status_when(lambda report: report["daemon"] and report["volumes"])
        guest.config.write_text("stratgy = 1\n" + good)
        daemon.send_signal(signal.SIGHUP)
        assert any("did you mean strategy" in line for line in daemon.stderr)
        guest.config.write_text(good + '[[volume]]\nname = "data"\nmountpoint = "etc"')
        daemon.send_signal(signal.SIGHUP)
        assert guest.status_when(lambda report: states(report) == {"data": "invalid"})["daemon"]


@pytest.mark.parametrize(
    "line",
    [
        "boot",
        "run",
        "refresh",
        "shutdown",
        "pause",
        "resume",
        "pin a ::1",
        "unpin a",
        "remount a",
        "clean",
    ],
)
def test_only_root_may_change_anything(guest, line):
    assert "only root may" in guest.run(line, 1, under=NOT_ROOT).stderr
    assert not (guest.folder / "state").exists() and not guest.metadata.requests


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stauts", "did you mean status"),
        ("pause nothing", "no volume is named nothing"),
        ("explain nothing", "no volume nothing"),
        ("explain a/b", "letters, digits"),
        ("pin data 192.0.2.300", "not an IP address"),
        ("boot --timeout nan", "number of seconds"),
        ("wait --timeout -1", "number of seconds"),
        ("import-fstab /nonexistent", "cannot read"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(guest, line, cause):
    done = guest.run(line, 2)
    assert cause in done.stderr and done.stdout == ""


def test_a_bad_configuration_exits_2(guest):
    guest.config.write_text("[metadata]\nintervall = 5")
    for line in ("status --json", "run", "doctor"):
        done = guest.run(line, 2)
        assert "did you mean interval" in done.stderr and done.stdout == ""


def test_forcing_asks_first(guest):
    guest.publish(guest.volume("data"))
    guest.run("refresh", 3)
    for answer in ("", "n\n"):
        assert "was left alone" in guest.run("remount data --force", 1, input=answer).stderr
    assert "cannot remount" in guest.run("remount data --force", 1, input="y\n").stderr
    assert "Force it?" not in guest.run("remount data --force --yes", 1).stderr


def test_doctor_names_a_fix_for_each_failure(guest):
    (guest.folder / "hosts").write_text("192.0.2.10 known.example.test\n")
    guest.publish(guest.volume("a", "known.example.test"), guest.volume("b", "lost.example.test"))
    checks = {check["name"]: check for check in guest.json("doctor", 3)["checks"]}
    assert checks["metadata"]["ok"] and checks["name known.example.test"]["ok"]
    failed = {name for name, check in checks.items() if not check["ok"]}
    assert {"daemon", "dns", "name lost.example.test", "volume a", "volume b"} <= failed
    assert all(checks[name]["fix"] for name in failed)

    guest.metadata.failure = True
    assert "mdata-get" in guest.run("doctor", 3).stdout


def test_clean_removes_what_the_agent_wrote_and_nothing_else(guest):
    guest.publish(guest.volume("data"))
    with guest.started("run"):
        guest.status_when(lambda report: report["daemon"] and report["volumes"])
        guest.run("pause data")
        assert "guestinit is running" in guest.run("clean", 1).stderr
    (guest.folder / "state" / "theirs.json").write_text('{"format": 1}')

    assert "--overrides" in guest.run("clean").stderr
    assert [f.name for f in (guest.folder / "state").iterdir() if f.stat().st_size] == [
        "theirs.json"
    ]
    assert guest.json("status", None)["volumes"] == guest.json("events")["events"] == []
    assert (guest.folder / "overrides.json").exists()
    guest.run("clean --overrides")
    assert not (guest.folder / "overrides.json").exists()


def test_import_fstab_keeps_remarks_out_of_its_result(guest):
    done = guest.run("import-fstab -", 3, input="a:/b /mnt/b nfs bg\na:/c /mnt/b nfs\n")
    assert (
        done.stdout
        == '[[volume]]\nname = "b"\nnfsvolume = "a:/b"\nmountpoint = "/mnt/b"\nmode = "rw"\n'
    )
    assert "line 1: left out bg" in done.stderr and "line 2: " in done.stderr


def test_output_that_cannot_be_written_is_one_line_or_none(guest):
    with open("/dev/full", "w") as full:
        assert guest.run("status", 1, stdout=full).stderr == "guestinit: No space left on device\n"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert guest.run("status", 1, stdout=closed).stderr == ""


def test_a_bug_is_one_line_too(monkeypatch, caplog):
    monkeypatch.setattr(published, "read", lambda *_: 1 / 0)
    assert cli._exit_code(["status"]) == 1
    assert "internal error" in caplog.text


def test_status_loads_no_heavy_library(guest):
    guest.publish(guest.volume("data", "nfs.example.test"))
    guest.run("refresh", 3)
    log = guest.run("status", 3, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in loaded
    assert not loaded & {"dns", "pyroute2", "cryptography", "ssl", "http"}
