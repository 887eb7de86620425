"""The planner's rules for choosing an address, one scenario each."""

import pytest

from guestinit.model import (
    PIN,
    Candidate,
    Candidates,
    Finding,
    InvalidVolume,
    Mount,
    MountTable,
    Offer,
    Route,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Claim, Observed, move, plan
from guestinit.plan.data import Notes
from guestinit.status.sentences import words

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"
DATA = Volume("data", A, "/data", "/mnt/data")
AT_A = Mount("/mnt/data", "/data", A, "0:50", first_address=A, route=Route("repoint", A))
OURS = {"/mnt/data": Claim("data", "/data", "rw", ())}
SAME = Finding(Verdict.SAME, offer=Offer(3))
NEW = Finding(Verdict.UNPROVEN, offer=Offer(3))
OTHER = Finding(Verdict.DIFFERENT, "another volume", Offer(3))
SILENT = Finding(Verdict.SILENT, "it does not answer")


def live(address):
    return Candidate(address, "dns")


def unseen(address):
    """Only the name's own servers give it."""
    return Candidate(address, "dns", needs_proof=True)


def frozen(address):
    return Candidate(address, "sdc:volumes", live=False)


def decide(answers, *found, mounts=(), wanted=None, pending=False, **facts):
    wanted = wanted or Wanted((DATA,))
    facts.setdefault("candidates", {"data": Candidates(found, pending)})
    facts["notes"] = Notes(facts.pop("claims", {}))
    observed = Observed(MountTable(tuple(mounts), facts.pop("others", {})), **facts)
    for _ in range(2):  # an answer may raise another question
        questions = plan(wanted, observed).questions
        findings = {q: answers[q.address] for q in questions if q.address in answers}
        observed = observed._replace(findings=findings)
    return plan(wanted, observed).decisions


def outcome(decisions):
    return [(d.state, d.action and (d.action.kind, d.action.address)) for d in decisions]


@pytest.mark.parametrize(
    ("answers", "found", "expected"),
    [
        ({A: NEW, B: NEW}, [live(A), live(B)], ("waiting", ("mount", A))),
        ({B: NEW}, [live(A), live(B)], ("waiting", ("mount", B))),
        ({A: NEW, B: NEW}, [frozen(A), live(B)], ("waiting", ("mount", B))),
        ({A: NEW}, [frozen(A), live(B)], ("waiting", None)),
        ({A: NEW, B: SILENT}, [frozen(A), live(B)], ("waiting", ("mount", A))),
        ({A: OTHER, B: SAME}, [live(A), frozen(B)], ("waiting", ("mount", B))),
        ({A: OTHER}, [live(A), live(B)], ("waiting", None)),
        ({A: OTHER}, [live(A)], ("blocked", None)),
        ({A: OTHER}, [frozen(A)], ("blocked", None)),
        ({A: SILENT}, [live(A)], ("waiting", None)),
        ({A: SILENT, B: NEW}, [live(A), unseen(B)], ("waiting", None)),
        ({A: SILENT, B: OTHER}, [live(A), unseen(B)], ("waiting", None)),
        ({A: SILENT, B: SAME}, [live(A), unseen(B)], ("waiting", ("mount", B))),
    ],
)
def test_where_a_volume_is_mounted_from(answers, found, expected):
    assert outcome(decide(answers, *found)) == [expected]


@pytest.mark.parametrize(
    ("answers", "found", "expected"),
    [
        ({A: SAME, B: SAME}, [live(B), live(A)], ("mounted", None)),
        ({A: SAME, B: SAME}, [unseen(B)], ("mounted", None)),
        ({A: SILENT, B: SAME}, [live(A), unseen(B)], ("moving", ("move", B))),
        ({A: SILENT, B: OTHER}, [live(A), unseen(B)], ("unreachable", None)),
        ({A: SAME, B: SAME}, [live(B)], ("moving", ("move", B))),
        ({A: SAME, B: SAME}, [frozen(B)], ("mounted", None)),
        ({A: SAME, B: SAME}, [frozen(A), live(B)], ("moving", ("move", B))),
        ({A: SAME, B: SILENT}, [live(B)], ("mounted", None)),
        ({A: SAME, B: OTHER}, [live(B)], ("blocked", None)),
        ({A: SILENT, B: SAME}, [live(A), frozen(B)], ("moving", ("move", B))),
        ({A: SILENT, B: OTHER, C: SAME}, [live(B), live(C)], ("moving", ("move", C))),
        ({A: SILENT, B: NEW}, [live(B)], ("blocked", None)),
        ({A: SILENT, B: SILENT}, [live(B)], ("unreachable", None)),
        ({A: OTHER}, [live(A)], ("stale", None)),
        (
            {A: SILENT, "2001:db8::1": SAME},
            [live("2001:db8::1")],
            ("moving", ("remount", "2001:db8::1")),
        ),
    ],
)
def test_whether_a_mounted_volume_stays(answers, found, expected):
    assert outcome(decide(answers, *found, mounts=[AT_A])) == [expected]


def test_nothing_is_mounted_from_an_address_that_a_moved_mount_is_still_filed_under():
    moved = Mount("/mnt/other", "/other", B, "0:51", first_address=A, route=Route("repoint", B))
    (refused,) = decide({A: NEW}, live(A), mounts=[moved])
    assert (refused.state, refused.action, words(refused).step) == (
        "blocked",
        None,
        "unmount /mnt/other",
    )
    others = decide({A: NEW, C: NEW}, live(A), live(C), mounts=[moved])
    assert outcome(others) == [("waiting", ("mount", C))]


def test_a_frozen_address_waits_for_the_first_lookup_unless_it_is_the_remembered_volume():
    assert outcome(decide({A: NEW}, frozen(A), pending=True)) == [("waiting", None)]
    assert outcome(decide({A: SAME}, frozen(A), pending=True)) == [("waiting", ("mount", A))]


def test_a_mount_leaves_an_address_that_the_guest_is_about_to_lose_the_way_to():
    decisions = decide({A: SAME, B: SAME}, live(A), live(B), mounts=[AT_A], leaving=frozenset({A}))
    assert outcome(decisions) == [("moving", ("move", B))]


@pytest.mark.parametrize(("origin", "action"), [("local", None), (PIN, ("move", B))])
def test_volumes_on_one_connection_do_not_pull_it_to_and_fro(origin, action):
    logs = Volume("logs", A, "/logs", "/mnt/logs")
    decisions = decide(
        {A: SAME, B: SAME},
        mounts=[AT_A, AT_A._replace(mountpoint="/mnt/logs", export="/logs", device="0:51")],
        wanted=Wanted((DATA._replace(origin=origin), logs)),
        candidates={"data": Candidates((live(B),)), "logs": Candidates((live(A),))},
    )
    assert [step for _, step in outcome(decisions)] == [action, None]


def test_a_pause_holds_back_a_move_and_says_so():
    (held,) = decide({A: SILENT, B: SAME}, live(B), mounts=[AT_A], paused=frozenset({"data"}))
    assert (held.state, held.action, held.trouble) == ("paused", None, True)
    assert "held back" in words(held).reason and f"dns lists {B}" in words(held).reason


@pytest.mark.parametrize(
    ("wanted", "claims", "expected"),
    [
        (Wanted(), OURS, [("unmounting", ("unmount", A))]),
        (Wanted(), {}, []),
        (Wanted(), {"/mnt/data": OURS["/mnt/data"]._replace(device="0:99")}, []),
        (Wanted(complete=False), OURS, [("mounted", None)]),
        (Wanted(invalid=(InvalidVolume("data", None, "local", "bad"),)), OURS, [("invalid", None)]),
    ],
)
def test_only_a_whole_list_unmounts_and_only_what_is_ours(wanted, claims, expected):
    assert outcome(decide({}, mounts=[AT_A], wanted=wanted, claims=claims)) == expected


def test_a_renamed_volume_stays_and_another_on_its_mountpoint_replaces_it():
    claims = {"/mnt/data": Claim("old", "/data", "rw", ())}
    assert outcome(decide({A: SAME}, live(A), mounts=[AT_A], claims=claims)) == [("mounted", None)]
    replaced = decide({A: SAME}, live(B), mounts=[AT_A], claims=claims)
    assert outcome(replaced) == [("unmounting", ("unmount", A))]


@pytest.mark.parametrize("path", ["/mnt/data", "/mnt/data/inner"])
def test_a_mount_never_covers_another(path):
    assert outcome(decide({A: NEW}, live(A), others={path: "ext4"})) == [("blocked", None)]


@pytest.mark.parametrize(
    ("answers", "other", "has_lead"),
    [
        ({A: SILENT}, live(B), True),
        ({A: SILENT, B: SAME}, live(B), True),
        ({A: SILENT}, frozen(B), False),
        ({A: SILENT, B: SILENT}, live(B), False),
        ({A: SILENT, B: OTHER}, live(B), False),
    ],
)
def test_the_sources_rest_only_while_a_new_address_may_be_the_one(answers, other, has_lead):
    (decision,) = decide(answers, other, mounts=[AT_A])
    assert (decision.trouble, move.has_lead(decision.stage)) == (True, has_lead)


ZONE_PATH = "/zones/a27c64e1-0d93-4c5f-b8a6-3e9f1720d4cb/data"
HEARD = frozenset({"data"})


def renewing(export, on_stale):
    volume = DATA._replace(export=export, on_stale=on_stale)
    return {"wanted": Wanted((volume,)), "mounts": [AT_A._replace(export=export)]}


@pytest.mark.parametrize(
    ("export", "on_stale", "answers", "found", "expected"),
    [
        (ZONE_PATH, None, {A: OTHER}, [frozen(A)], ("stale", ("remount", A))),
        (ZONE_PATH, "report", {A: OTHER}, [live(A)], ("stale", None)),
        (ZONE_PATH, None, {A: OTHER, B: SAME}, [live(B)], ("moving", ("move", B))),
        (ZONE_PATH, None, {A: OTHER}, [live(B)], ("stale", None)),
        (ZONE_PATH, None, {A: SILENT, B: OTHER}, [live(B)], ("moving", ("remount", B))),
        (ZONE_PATH, None, {A: OTHER._replace(offer=None)}, [live(A)], ("stale", None)),
        ("/data", None, {A: OTHER}, [live(A)], ("stale", None)),
        ("/data", "remount", {A: OTHER}, [live(A)], ("stale", ("remount", A))),
        ("/data", "remount", {A: OTHER}, [frozen(A)], ("stale", ("remount", A))),
        ("/data", "remount", {A: OTHER, B: SILENT}, [frozen(A), live(B)], ("stale", None)),
        ("/data", "remount", {A: OTHER}, [live(A)._replace(live=False)], ("stale", None)),
    ],
)
def test_new_handles_are_accepted_by_path_or_by_setting(export, on_stale, answers, found, expected):
    decisions = decide(answers, *found, looked_up=HEARD, **renewing(export, on_stale))
    assert outcome(decisions) == [expected]


def test_new_handles_wait_for_the_sources_which_may_know_where_the_old_ones_went():
    assert outcome(decide({A: OTHER}, live(A), **renewing("/data", "remount"))) == [("stale", None)]


@pytest.mark.parametrize(
    ("export", "on_stale", "expected"),
    [
        (ZONE_PATH, None, ("waiting", ("mount", A))),
        (ZONE_PATH, "report", ("blocked", None)),
        ("/data", "remount", ("waiting", ("mount", A))),
    ],
)
def test_a_boot_after_a_migration(export, on_stale, expected):
    wanted = renewing(export, on_stale)["wanted"]
    assert outcome(decide({A: OTHER}, frozen(A), wanted=wanted)) == [expected]
    with_old_handles = decide({A: OTHER, B: SAME}, frozen(A), frozen(B), wanted=wanted)
    assert outcome(with_old_handles) == [("waiting", ("mount", B))]
