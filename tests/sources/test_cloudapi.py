"""CloudAPI's place among the sources, against the stand-in that checks signatures."""

import subprocess
import time

import pytest

from guestinit.config import CloudApiSettings
from guestinit.model import Candidate
from guestinit.sources.gather import Caller
from tests.sources.rig import addresses, candidates, settle
from tests.standins.cloudapi import CloudApi, refusal

MOVED = {"name": "data", "state": "ready", "filesystem_path": "192.0.2.11:/exports/data"}


@pytest.fixture
def api(rig):
    key = rig.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
    with CloudApi(volumes=[MOVED]) as api:
        api.add_key(key.with_suffix(".pub").read_text())
        rig.configure(cloudapi=CloudApiSettings(api.url, "acme", key, refill=3600))
        yield api


def trouble():
    return {"data": time.monotonic()}


def test_it_is_asked_only_in_trouble_and_its_answer_comes_last_and_is_kept(rig, api):
    daemon = rig.look(Caller.DAEMON)
    daemon.demand()
    settle(daemon)
    assert len(api.requests) == 0
    settle(daemon, trouble())
    assert candidates(daemon).found[1:] == (Candidate("192.0.2.11", "cloudapi", live=False),)
    rig.reboot()
    assert addresses(rig.look(Caller.BOOT)) == ["192.0.2.10", "192.0.2.11"]
    assert len(api.requests) == 1


def test_a_volume_missing_from_the_list_keeps_its_address(rig, api):
    rig.look(trouble=trouble())
    api.volumes = []
    found = candidates(rig.look(trouble=trouble()))
    assert (found.found[-1].address, len(api.requests)) == ("192.0.2.11", 2)
    assert "does not list it" in found.notes[0]


def test_a_namesake_with_another_export_is_no_candidate(rig, api):
    api.volumes = [{**MOVED, "filesystem_path": "192.0.2.11:/other"}]
    assert addresses(rig.look(trouble=trouble())) == ["192.0.2.10"]


def test_failures_spend_its_own_small_bucket(rig, api):
    api.script.extend(refusal(429, "RequestThrottled", "slow down") for _ in range(9))
    for _ in range(9):
        sources = rig.look(Caller.BOOT, trouble())
    assert len(api.requests) == 8
    assert sources.report().sources["cloudapi"].error
    assert sources.report().error is None


def test_retry_after_binds_other_processes(rig, api):
    api.script.append(refusal(503, "ServiceUnavailable", "later", Retry_After="600"))
    for _ in range(3):
        rig.look(Caller.BOOT, trouble())
    assert len(api.requests) == 1


def test_it_can_follow_a_volume_that_it_has_been_seen_to_list(rig, api):
    sources = rig.look()
    (volume,) = sources.wanted().volumes
    assert sources.cannot_follow(volume, "192.0.2.11")
    sources.ask_cloudapi()
    assert settle(sources).cannot_follow(volume, "192.0.2.11") is None
    assert sources.cannot_follow(volume, "192.0.2.12")
