"""`guestinit run` and `guestinit address`, end to end in a guest's namespace."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from guestinit import cli
from tests.addresses.namespaces import listed, until
from tests.standins.metadata import MetadataHost

KEY = "guestinit:addresses"
V4, V6 = "192.0.2.77/24", "2001:db8::77/64"
SETTINGS = """
brand = "{brand}"
state_dir = "{folder}/state"
run_dir = "{folder}/run"
[metadata]
transport = "unix:{folder}/metadata"
interval = 0.5
burst = 1000
[dns]
nameservers = ["127.0.0.1:5353"]
[addresses]
enabled = {enabled}
"""
# Stands in front of pyroute2, and holds up its import for as long as the file `loaded` exists.
SLOW_IMPORT = """
import os, sys, time
folder = os.path.dirname(__file__)
while os.path.exists(f"{folder}/loaded"):
    time.sleep(0.05)
sys.path.remove(folder)
del sys.modules["pyroute2"]
import pyroute2
"""


class Installed:
    def __init__(self, guest, folder, metadata):
        self.guest, self.folder, self.metadata = guest, folder, metadata
        self.config = folder / "config.toml"
        self.argv = [sys.executable, "-m", "guestinit", "--config", str(self.config)]
        self.configure()

    def configure(self, more="", brand="kvm", enabled="true"):
        settings = SETTINGS.format(folder=self.folder, brand=brand, enabled=enabled)
        self.config.write_text(settings + more)

    def run(self, line, expect=0):
        with self.guest.entered():
            done = subprocess.run([*self.argv, *line.split()], capture_output=True, text=True)
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    @contextlib.contextmanager
    def daemon(self, **options):
        with self.guest.entered():
            process = subprocess.Popen([*self.argv, "run"], **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def installed(guest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")  # short enough for a socket's path
    with MetadataHost() as metadata:
        metadata.serve_unix(folder / "metadata")
        yield Installed(guest, folder, metadata)


def test_the_daemon_follows_metadata_through_a_wipe_an_outage_and_lost_files(
    installed, guest, peer
):
    before, metadata = guest.snapshot(), installed.metadata
    metadata.values[KEY] = listed({"address": V4, "gateway": "192.0.2.1"}, V6)

    def attached():
        shown = guest.ip("addr show")
        return "metric 1700000000" in shown and "metric 1700000010" in shown

    with installed.daemon():
        until(attached)
        assert peer.reaches("192.0.2.77") and peer.reaches("2001:db8::77")
        whole = guest.snapshot()

        metadata.failure = True
        guest.ip(f"addr del {V4} dev eth0")
        until(lambda: guest.snapshot() == whole, 45)  # sooner than the periodic pass

    for folder in ("state", "run"):
        shutil.rmtree(installed.folder / folder)
    installed.run("refresh", expect=3)
    assert guest.snapshot() == whole

    metadata.failure = False
    del metadata.values[KEY]
    with installed.daemon():
        until(lambda: guest.snapshot() == before)
    assert peer.misses("192.0.2.77")


def test_on_a_loaded_guest_a_listed_address_is_attaching_and_says_why(installed, tmp_path):
    def shown():
        time.sleep(0.5)  # each look starts an interpreter
        report = json.loads(installed.run("address list --json", expect=None).stdout)
        return {each["address"]: each["state"] for each in report["addresses"]}

    (tmp_path / "pyroute2.py").write_text(SLOW_IMPORT)
    (tmp_path / "loaded").touch()
    slowed = {**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    installed.metadata.values[KEY] = listed(V4)
    with open(tmp_path / "log", "w") as log, installed.daemon(env=slowed, stderr=log):
        try:
            until(lambda: f"{V4}: still attaching: the network" in (tmp_path / "log").read_text())
            (waiting,) = json.loads(installed.run("address list --json", 3).stdout)["addresses"]
            assert (waiting["address"], waiting["state"]) == (V4, "attaching")
            assert "the network is being read" in waiting["reason"]

            installed.metadata.values[KEY] = listed(V4, V6)  # while that pass is under way
            until(lambda: shown() == {V4: "attaching", V6: "attaching"})
        finally:
            (tmp_path / "loaded").unlink()
        until(lambda: shown() == {V4: "attached", V6: "attached"})


@pytest.mark.parametrize("through_daemon", [False, True])
def test_attach_list_and_detach(installed, guest, peer, through_daemon):
    before = guest.snapshot()
    with installed.daemon() if through_daemon else contextlib.nullcontext():
        if through_daemon:
            until(lambda: installed.metadata.requests)
        for _ in range(2):
            assert "attached" in installed.run(f"address attach {V4} --gateway 192.0.2.1").stdout
            assert peer.reaches("192.0.2.77")
        assert json.loads(installed.run("address list --json").stdout)["addresses"] == [
            {
                "address": V4,
                "interface": "eth0",
                "kind": "floating",
                "state": "attached",
                "reason": None,
            }
        ]
        assert installed.run("address detach 192.0.2.77").stdout == "Detached 192.0.2.77.\n"
        assert guest.snapshot() == before
        assert "not a floating address" in installed.run(f"address detach {V4}").stdout


def test_an_address_in_use_stays_listed_and_the_guests_own_does_not(installed, peer):
    assert "is using it" in installed.run("address attach 192.0.2.1/24", expect=3).stdout
    assert "left alone" in installed.run("address attach 192.0.2.50/24", expect=1).stderr
    stored = json.loads((installed.folder / "overrides.json").read_text())["addresses"]
    assert [entry["address"] for entry in stored] == ["192.0.2.1/24"]


def test_commands_do_not_overrule_metadata_or_break_its_limits(installed, guest):
    installed.metadata.values[KEY] = listed({"address": V4, "kind": "ephemeral"})
    plan = json.loads(installed.run("plan --json").stdout)
    assert plan["actions"] == [{"action": "attach", "address": V4, "interface": "eth0"}]
    assert V4 not in guest.addresses()

    assert f"metadata key {KEY}" in installed.run(f"address detach {V4}", expect=1).stderr
    assert "limit of 1" in installed.run(f"address attach {V6} --kind ephemeral", expect=1).stderr
    assert guest.addresses() == ["192.0.2.50/24", V4, "2001:db8::50/64"]


@pytest.mark.parametrize(
    ("settings", "line", "code", "message"),
    [
        ({"enabled": "false"}, f"attach {V4}", 2, "enabled = true"),
        ({"brand": "lx"}, f"attach {V4}", 1, "does not let an LX zone"),
        ({}, "attach 192.0.2.77/99", 2, "prefix length from 8 to 32"),
        ({}, "detach nonsense", 2, "not an IP address"),
        ({"more": f'[[address]]\naddress = "{V4}"'}, f"detach {V4}", 1, "config.toml"),
        ({"moving": True}, f"attach {V4}", 1, "nothing was changed; retry in 5 seconds"),
        ({"moving": True}, f"detach {V4}", 1, "volume data is moving"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(
    installed, guest, monkeypatch, caplog, settings, line, code, message
):
    if settings.get("moving"):
        report = {"volumes": [{"name": "data", "state": "moving"}], "addresses": []}
        monkeypatch.setattr("guestinit.status.current", lambda _: report)
    else:
        installed.configure(**settings)
    monkeypatch.setattr(cli.logs, "setup", lambda daemon: None)
    with guest.entered(), pytest.raises(SystemExit) as ended:
        cli.main(["--config", str(installed.config), "address", *line.split()])
    assert ended.value.code == code
    assert message in caplog.text
    assert not (installed.folder / "overrides.json").exists()
