"""When a zone's volume gets a relay. tests/lab/test_relay.py has the relay at work."""

import pytest

from guestinit.model import (
    Candidate,
    Candidates,
    Finding,
    Mount,
    MountTable,
    Route,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Observed, plan
from guestinit.plan.data import Means, Notes
from guestinit.volumes.users import Users
from tests.agent.world import Kernel

A, B = "192.0.2.1", "192.0.2.2"
DATA = Volume("data", "nas.test", "/data", "/mnt/data")
OURS, THEIRS = Mount("/mnt/data", "/data", A, "1"), Mount("/srv/theirs", "/theirs", A, "2")
RELAYED = OURS._replace(address=B, first_address=A, route=Route("relay", "relayed", A))


def decide(mounts=(OURS,), silent=(A,), lacks=(), listed=(B, True), **observed):
    """Answers every question that the planner asks."""
    address, live = listed
    candidates = {"data": Candidates((Candidate(address, "dns", live),))}
    observed["means"] = Means(relaying=observed.pop("relaying", "never"))
    seen, findings = Observed(MountTable(mounts), candidates, **observed), {}
    for _ in range(3):
        made = plan(Wanted((DATA,)), seen._replace(findings=findings))
        for question in made.questions:
            verdict = Verdict.DIFFERENT if question.export in lacks else Verdict.SAME
            findings[question] = Finding(Verdict.SILENT if question.address in silent else verdict)
    return made.decisions[0].action, {question.address for question in findings}


@pytest.mark.parametrize(
    ("relaying", "silent", "is_busy", "kind", "spares_hooks"),
    [
        ("in need", [A], True, "move", None),
        ("in need", [A], False, "remount", True),
        ("in need", [A], None, None, None),
        ("in need", [], True, "remount", False),
        ("always", [], True, "move", None),
        ("never", [A], True, "remount", False),
    ],
)
def test_only_a_busy_volume_that_would_hang_is_relayed(
    relaying, silent, is_busy, kind, spares_hooks
):
    busy = {} if is_busy is None else {"/mnt/data": is_busy}
    action, _ = decide(silent=silent, relaying=relaying, busy=busy)
    assert (action and action.kind, getattr(action, "spares_hooks", None)) == (kind, spares_hooks)


def test_every_mount_of_the_address_goes_along_and_must_be_proven():
    mounts = OURS, THEIRS, Mount("/srv/apart", "/apart", "192.0.2.9", "3")
    zone = {"relaying": "in need", "busy": {"/mnt/data": True}}
    assert decide(mounts, lacks=["/apart"], **zone)[0].mounts == (OURS, THEIRS)
    assert decide(mounts, lacks=["/theirs"], **zone)[0].kind == "remount"


def test_a_relay_ends_with_a_remount_once_its_server_answers():
    action, _ = decide((RELAYED,), relaying="in need")
    assert (action.kind, action.address, action.spares_hooks) == ("remount", B, False)
    assert decide((RELAYED,), silent=[B], relaying="in need")[0] is None


def test_a_zone_fences_only_the_address_that_it_relays_to():
    def fences(mount):
        seen = Observed(MountTable((mount,)), notes=Notes(known=frozenset(["data"])))
        silences = dict.fromkeys(plan(Wanted((DATA,)), seen).questions, Finding(Verdict.SILENT))
        made = plan(Wanted((DATA,)), seen._replace(findings=silences))
        return [(fence.address, fence.is_closed) for fence in made.fences]

    assert (fences(OURS), fences(RELAYED)) == ([], [(B, True)])


def test_only_a_live_source_has_the_taken_address_asked():
    assert decide((RELAYED,), silent=[B], listed=(A, False), relaying="in need") == (None, {B})
    action, _ = decide((RELAYED,), silent=[B], listed=(A, True), relaying="in need")
    assert (action.kind, action.address) == ("move", A)


@pytest.mark.parametrize("relaying", ["in need", "always"])
def test_users_are_not_looked_for_while_a_slow_remount_is_under_way(guest, monkeypatch, relaying):
    monkeypatch.setattr(Users, "relaying", relaying)
    monkeypatch.setattr(Kernel, "holders", lambda *_: guest.step("holders") or [])
    guest.moves_live = False
    guest.serve("data", A)
    guest.want("data", A)
    guest.run()

    def linger(step):
        if step == "before unmount":
            guest.now += 5
            guest.agent.look_again()
            for _ in range(3):
                guest.agent.step()
                guest.finish_jobs()

    server = guest.servers.pop(A)
    guest.run()
    guest.fault = linger
    guest.servers[B], guest.names["data"] = server, B
    assert guest.run(60) == ["unmount", "mount"]
    began = guest.steps.index("before unmount")
    assert "holders" in guest.steps[:began]
    assert "holders" not in guest.steps[began:]
