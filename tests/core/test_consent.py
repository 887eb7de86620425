"""An older copy is mounted only with a person's consent."""

import pytest

from guestinit.model import (
    Candidate,
    Candidates,
    Finding,
    Mount,
    MountTable,
    Offer,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Observed, plan
from guestinit.plan.data import ANYTHING, Remount
from guestinit.status.sentences import say, words

A, B = "192.0.2.1", "192.0.2.2"
DATA = Volume("data", "nas.test", "/data", "/mnt/data")
AT_A = Mount("/mnt/data", "/data", A, "1")
SAME, BEHIND = Finding(Verdict.SAME, offer=Offer(3)), Finding(Verdict.BEHIND, "15 s", Offer(3))


def decide(request, mounts=(AT_A,), by_notes=BEHIND, by_mount=BEHIND):
    candidates = {"data": Candidates((Candidate(B, "dns"),))}
    seen = Observed(MountTable(mounts), candidates, remounts={"data": request} if request else {})
    for _ in range(3):
        made = plan(Wanted((DATA,)), seen)
        seen = seen._replace(
            findings={q: by_mount if q.mount else by_notes for q in made.questions}
        )
    return made.decisions[0]


@pytest.mark.parametrize("by_notes", [BEHIND, SAME])
def test_a_remount_says_how_far_behind_it_is_and_force_alone_does_not_accept_it(by_notes):
    refused = decide(Remount(force=True), by_notes=by_notes)
    assert refused.action is None
    assert say(refused.unconfirmed.description) == f"{B} has an older copy of the volume: 15 s"
    for answer in (ANYTHING, refused.unconfirmed.key):
        action = decide(Remount(True, answer), by_notes=by_notes).action
        assert (action.address, action.force, action.replaces) == (B, True, "15 s")


def test_a_live_name_does_not_lead_a_first_mount_to_it():
    refused = decide(None, mounts=())
    assert (refused.state, refused.action) == ("blocked", None) and "15 s" in words(refused).reason
    assert decide(Remount(accepts=ANYTHING), mounts=()).action.kind == "mount"


def test_the_server_in_use_needs_no_consent_though_the_notes_are_out_of_date():
    unproven = Finding(Verdict.UNPROVEN, "we know none of its files", Offer(3))
    running = Finding(Verdict.SAME, is_same_server=True)
    action = decide(Remount(), by_notes=unproven, by_mount=running).action
    assert (action.kind, action.replaces) == ("remount", "")
