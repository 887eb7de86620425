"""A SIGKILL after every step leaves all of an address, or none of it, after the next pass."""

import json
import os
import signal

import pytest

from guestinit.addresses.linux import backend
from tests.addresses.namespaces import listed, states

IPS = ("192.0.2.77", "2001:db8::77")
WANTED = listed(
    {"address": "192.0.2.77/24", "gateway": "192.0.2.1"},
    {"address": "2001:db8::77/64", "gateway": "2001:db8::1"},
)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def killed(guest, tmp_path):
    def run(steps, listed, servers=()):
        """Returns how many steps the longest script had."""
        record = tmp_path / "steps"
        agent = os.fork()
        if agent == 0:
            try:
                backend.WORKER = "tests.addresses.workers:dying"
                os.environ.update(STEPS=str(steps), RECORD=str(record))
                guest.reconcile(listed, servers=servers)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1]) == -signal.SIGKILL
        guest.forget()
        return json.loads(record.read_text())

    return run


def test_a_kill_at_every_step_of_attaching_and_of_detaching(guest, peer, killed):
    none = guest.snapshot()
    guest.reconcile(WANTED)
    whole = guest.snapshot()
    guest.reconcile("")
    for step in range(1, 8):
        # Address, routes, rule, announcement, mark: six steps for IPv4, seven for IPv6.
        assert killed(step, WANTED) == 7
        assert ("attaching" in states(guest.preview(WANTED)).values()) == (step < 7)
        assert set(states(guest.reconcile(WANTED)).values()) == {"attached"}
        assert guest.snapshot() == whole
        assert all(map(peer.reaches, IPS))

        assert killed(min(step, 5), "") == 5
        assert guest.reconcile(None).statuses == ()
        assert guest.snapshot() == none


def test_a_half_attached_address_is_undone_if_nothing_says_that_it_is_wanted(guest, killed):
    none = guest.snapshot()
    for step in (1, 3, 5):
        killed(step, WANTED)
        assert guest.snapshot() != none
        assert guest.reconcile(None).statuses == ()
        assert guest.snapshot() == none


def test_a_half_detached_address_is_attached_again_if_it_is_wanted_after_all(guest, killed):
    guest.reconcile(WANTED)
    whole = guest.snapshot()
    for step in (1, 3):
        killed(step, "")
        guest.reconcile(WANTED)
        assert guest.snapshot() == whole


def test_a_kill_just_after_the_address_has_gone_leaves_no_mount_hanging(guest, peer, killed):
    peer.serve(2049)
    guest.reconcile(listed("192.0.2.77/24"))
    mount = guest.connect("192.0.2.1", 2049, source="192.0.2.77")
    mount.recv(64)
    assert killed(2, "", ["192.0.2.1"]) == 2
    assert "192.0.2.77/24" not in guest.addresses()
    guest.reconcile("", servers=["192.0.2.1"])
    with pytest.raises(ConnectionAbortedError):
        mount.recv(64)
