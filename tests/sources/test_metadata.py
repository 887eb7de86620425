import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from guestinit.config import Entry
from guestinit.model import Candidate
from guestinit.sources.gather import Caller
from tests.sources.rig import Rig, addresses, candidates, listing, names, settle, until

LOCAL = Entry("local", {"name": "own", "nfsvolume": "192.0.2.7:/own", "mountpoint": "/mnt/own"})


def test_the_platforms_address_is_not_live_and_the_owners_is(rig):
    assert candidates(rig.look()).found == (Candidate("192.0.2.10", "sdc:volumes", live=False),)
    rig.host.values["guestinit:volumes"] = listing("192.0.2.11:/exports/data")
    sources = rig.look()
    assert candidates(sources).found == (Candidate("192.0.2.11", "guestinit:volumes"),)
    assert [each["origin"] for each in sources.listings("data")] == [
        "sdc:volumes",
        "guestinit:volumes",
    ]


def test_reading_the_cache_asks_nothing_and_writes_nothing(rig):
    assert not rig.open().wanted().complete
    assert rig.open().report().budget == 20
    assert not rig.config.state_dir.exists()
    rig.look()
    assert (names(rig.open()), rig.open().report().budget, rig.fetches) == (["data"], 19, 1)


def test_a_fetch_is_four_requests_at_most_and_fixed_keys_are_read_once(rig):
    rig.configure(addresses_enabled=True)
    rig.host.values.update({"guestinit:addresses": "[]", "sdc:nics": "[{}]"})
    sources = rig.look(Caller.BOOT)
    assert (sources.value("guestinit:addresses"), sources.value("sdc:nics")) == ("[]", "[{}]")
    rig.look()
    assert (rig.fetches, len(rig.host.requests)) == (3, 12)
    assert rig.host.requests.count("sdc:dns_domain") == 1


def test_a_fetch_that_fails_half_way_changes_nothing(rig):
    rig.look()
    del rig.host.values["sdc:volumes"]
    rig.host.fail_after = len(rig.host.requests) + 1
    sources = rig.look()
    assert names(sources) == ["data"]
    assert "FAILURE" in sources.report().error
    rig.host.fail_after = None
    sources = rig.look()
    assert (names(sources), sources.wanted().complete, sources.report().error) == ([], True, None)


def test_a_refused_hint_does_not_cost_the_lists(rig):
    rig.host.fail_after = 3
    sources = rig.look()
    assert (names(sources), sources.wanted().complete, rig.fetches) == (["data"], True, 1)


@pytest.mark.parametrize(
    "value",
    ["<html>", "", '[{"name": "da', "7", b"\xff\xfd\xfc", "[" * 99, " " * (2 << 20)],
    ids=lambda value: repr(value[:8]),
)
def test_a_malformed_value_leaves_the_last_good_one_and_other_keys_apply(rig, value):
    rig.look()
    rig.host.values.update({"sdc:volumes": value, "guestinit:volumes": listing(name="more")})
    sources = rig.look()
    assert names(sources) == ["data", "more"]
    assert [problem.subject for problem in sources.wanted().problems] == ["sdc:volumes"]
    rig.reboot("clone")
    assert not rig.look().wanted().complete


def test_a_value_saved_on_windows_is_read(rig):
    rig.host.values["guestinit:volumes"] = (listing(name="more") + "\r\n").encode("utf-16")
    assert names(rig.look()) == ["data", "more"]


def test_an_earlier_boots_list_is_used_only_once_the_fetch_has_failed(rig):
    rig.configure(volumes=(LOCAL,))
    rig.look()
    rig.reboot()
    rig.host.failure = True
    sources = rig.open(Caller.BOOT)
    sources.poll({})
    assert (names(sources), sources.wanted().complete) == (["own"], False)
    assert names(settle(sources)) == ["data", "own"]


def test_a_boot_with_no_budget_uses_the_cache(rig):
    rig.configure("metadata", burst=2)
    for _ in range(5):
        rig.reboot()
        sources = rig.look(Caller.BOOT)
    assert (names(sources), rig.fetches) == (["data"], 2)
    assert sources.report().next_fetch > 3000


def test_an_image_brings_no_volumes_and_no_debt(rig):
    rig.configure("metadata", burst=1)
    rig.look()
    rig.reboot("clone")
    rig.host.failure = True
    sources = rig.look(Caller.BOOT)
    assert (names(sources), sources.wanted().complete, rig.fetches) == ([], False, 2)


def test_a_socket_that_comes_late_costs_nothing_meanwhile(rig):
    rig.transport = f"unix:{rig.folder}/late"
    sources = rig.look(Caller.BOOT)
    assert ("No such file" in sources.report().error, sources.report().budget) == (True, 20)
    rig.host.serve_unix(rig.folder / "late")
    until(lambda: names(sources) == ["data"], sources)


def test_a_daemon_goes_on_from_boot_and_notices_a_commands_fetch(rig):
    rig.look(Caller.BOOT)
    daemon = rig.look(Caller.DAEMON)
    wanted = daemon.wanted()
    rig.look()
    daemon.poll({})
    assert daemon.wanted() is wanted
    rig.host.values["guestinit:volumes"] = listing(name="more")
    rig.look()
    assert daemon.poll({})
    assert (names(daemon), rig.fetches) == (["data", "more"], 3)


def test_a_restarting_daemon_keeps_to_its_backoff(rig, monkeypatch):
    monkeypatch.setattr("guestinit.sources.schedule.FIRST_BACKOFF", 1e6)
    monkeypatch.setattr("random.Random.random", lambda _: 0.5)
    rig.host.failure = True
    for _ in range(5):
        rig.look(Caller.DAEMON)
    assert rig.fetches == 1


def test_trouble_brings_fetches_until_the_new_address_is_there(rig):
    daemon = rig.look(Caller.DAEMON)
    trouble = {"data": time.monotonic()}
    until(lambda: rig.fetches == 2 and not daemon.busy(), daemon, trouble)
    rig.host.values["sdc:volumes"] = listing("192.0.2.11:/exports/data")
    until(lambda: addresses(daemon) == ["192.0.2.11"], daemon, trouble)


def test_a_pin_is_the_only_candidate_and_its_trouble_asks_nobody(rig):
    rig.configure(pins={"data": "192.0.2.99"})
    daemon = rig.look(Caller.DAEMON, trouble={"data": time.monotonic()})
    assert candidates(daemon).found == (Candidate("192.0.2.99", "pin"),)
    assert daemon.next_due() > time.monotonic() + 1000


def test_concurrent_callers_share_a_fetch(rig):
    rig.host.drip, rig.host.piece = 0.05, 4
    callers = [rig.open() for _ in range(5)]
    for caller in callers:
        caller.poll({})
    assert [names(settle(caller)) for caller in callers] == [["data"]] * 5
    assert rig.fetches == 1


def damaged(content):
    document = json.loads(content)
    yield from ("", content[: len(content) // 2], "[]")
    for field in document:
        yield json.dumps({key: value for key, value in document.items() if key != field})
        for wrong in (None, "x", -1, float("nan"), [1], {"x": 1}):
            yield json.dumps({**document, field: wrong})


def test_no_damage_to_a_saved_file_crashes_it_or_reads_as_an_empty_list(rig):
    (rig.folder / "hosts").write_text("192.0.2.10 nas\n")
    rig.host.values["sdc:volumes"] = listing("nas:/data")
    rig.look()
    folders = (rig.config.state_dir, rig.config.run_dir)
    files = {path: path.read_text() for folder in folders for path in folder.iterdir()}
    for path in filter(files.get, files):
        for content in damaged(files[path]):
            path.write_text(content)
            sources = rig.open()
            sources.report()
            assert not sources.wanted().complete or addresses(sources) == ["192.0.2.10"]
        path.write_text(files[path])
    for path in files:
        path.write_text("")
    assert addresses(rig.look()) == ["192.0.2.10"]


AS_NOBODY = """
import os, pickle, sys, time
from guestinit.sources.gather import Caller
from tests.sources.rig import LoneSources
arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
os.setuid(65534)
sources = LoneSources(*arguments, Caller.COMMAND)
while sources.busy():
    sources.poll({})
    time.sleep(0.002)
print(len(sources.wanted().volumes), sources.report().budget, sources.report().error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_works_from_roots_answer():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        rig = Rig(Path(folder))
        os.chmod(rig.folder / "s", 0o600)
        arguments = pickle.dumps((rig.config, rig.machine, rig.transport)).hex()
        command = [sys.executable, "-c", AS_NOBODY, arguments]
        with rig.host:
            assert "run this as root" in subprocess.check_output(command, text=True)
            rig.look()
            assert subprocess.check_output(command, text=True) == "1 19 None\n"


def test_too_many_addresses_leave_the_last_good_value(rig):
    good = '[{"address": "198.51.100.1"}]'
    rig.configure(addresses_enabled=True)
    rig.host.values["guestinit:addresses"] = good
    rig.refresh()
    many = ", ".join(f'{{"address": "198.51.100.{host}"}}' for host in range(1, 34))
    rig.host.values["guestinit:addresses"] = f"[{many}]"
    sources = rig.refresh()
    assert sources.value("guestinit:addresses") == good
    assert "limit" in sources.report().error


def test_a_loop_of_commands_leaves_half_the_budget_though_a_volume_is_down(rig):
    rig.configure("metadata", interval=0.01)  # so that trouble is looked into at once
    for _ in range(25):
        sources = rig.refresh()
        time.sleep(0.02)
        settle(sources, {"data": time.monotonic()})
    assert (rig.fetches, sources.report().budget) == (10, 10)
