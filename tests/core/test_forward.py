"""Where new mounts of a forwarded address go, and what the status says of that."""

import pytest

from guestinit.config import Config, Entry, FollowSettings
from guestinit.model import (
    Candidate,
    Candidates,
    Finding,
    Mount,
    MountTable,
    Offer,
    Route,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Decision, Observed, forward, others, plan
from guestinit.plan.forward import Fault, Line, Trouble
from guestinit.sources.listing import list_wanted
from guestinit.sources.record import Record
from guestinit.status import forwards
from guestinit.status.sentences import words

OLD, A, B, NAME = "192.0.2.1", "192.0.2.2", "192.0.2.3", "nas.test"
AT_HOME = Mount("/mnt/data", "/data", OLD, "0:50", host=OLD, first_address=OLD)
REDIRECTED = AT_HOME._replace(address=A, route=Route("redirect", "redirected", OLD))
REPOINTED = AT_HOME._replace(address=A, route=Route("repoint", "moved"))
CONFIG = Config(follow=FollowSettings(forward={OLD: NAME}))


def line(*addresses, **how):
    return Line(OLD, NAME, Candidates(tuple(Candidate(a, "dns", **how) for a in addresses)))


def table(target, *mounts):
    return MountTable(mounts, forwards={} if target is None else {OLD: target})


@pytest.mark.parametrize(
    ("given", "found", "expected"),
    [
        (line(A, B), table(None), (A, B)),
        (line(A, B), table(B), (B, A)),
        (line(B), table(A), (B,)),
        (line(OLD), table(A), (OLD,)),
        (line(), table(None), ()),
        (line(), table(A), (A,)),
        (line(B, live=False), table(A), (A,)),
        (line(B, live=False), table(""), ()),
        (line(B, needs_proof=True), table(None), ()),
        (line("2001:db8::1"), table(None), ()),
        (line(B), table(None, AT_HOME), (OLD,)),
        (line(B), table(A, REDIRECTED), (A,)),
        (line(B), table(None, REPOINTED), (A,)),
        (line(B), table(A, AT_HOME._replace(address=A, first_address=A, host=A)), (B,)),
    ],
)
def test_it_stays_with_its_mounts_and_otherwise_believes_the_name(given, found, expected):
    assert forward.choices(given, found) == expected


SILENT = Fault(Trouble.SILENT, "it does not answer")


@pytest.mark.parametrize(
    ("given", "found", "cause", "said"),
    [
        (line(A), table(A), None, ""),
        (line(A), table(None), "checking", "being set up"),
        (line(), table(""), "no-address", "so new mounts wait"),
        (
            line("2001:db8::1"),
            table(A),
            "no-address",
            f"IPv4 address, so new mounts still go to {A}",
        ),
        (line(A)._replace(fault=SILENT), table(A), "no-answer", f"{A}, but it does not answer"),
        (line(B), table(A, REDIRECTED), "shared-connection", f"go to {A} with /mnt/data"),
        (line(A)._replace(fault=Fault(Trouble.NO_ROUTE)), table(A), "no-route", "no route"),
        (line(A)._replace(fault=Fault(Trouble.UNABLE)), table(None), "unprotected", "nftables"),
    ],
)
def test_its_status_names_the_cause(given, found, cause, said):
    (status,) = forwards.statuses([given], found, ())
    assert status["cause"] == cause and said in (status["reason"] or "")


def test_a_followed_mount_speaks_for_itself():
    followed = Decision("mnt-data", "/mnt/data", "blocked", mount=REDIRECTED)
    (status,) = forwards.statuses([line(B)], table(A, REDIRECTED), [followed])
    assert status["reason"] is None


def test_only_its_mounts_are_followed_by_its_name_however_they_were_made():
    mounts = [
        AT_HOME._replace(mountpoint=f"/mnt/{n}", device=f"0:{n}", host=host, first_address=first)
        for n, (host, first) in enumerate([(OLD, OLD), ("", OLD), ("x", OLD), (OLD, A), ("x", A)])
    ]
    found = others.followed(CONFIG, Wanted(), table(A, *mounts), {})
    assert {v.mountpoint: v.host for v in found} == {f"/mnt/{n}": NAME for n in range(4)}


def test_a_volume_that_is_listed_there_goes_by_the_name():
    entry = Entry("data", {"name": "data", "nfsvolume": f"{OLD}:/data", "mountpoint": "/mnt/data"})
    (volume,) = list_wanted(CONFIG._replace(volumes=(entry,)), Record({})).volumes
    assert volume.host == NAME


@pytest.mark.parametrize(("target", "cause"), [(OLD, None), (A, "address-taken")])
def test_another_name_that_gives_the_address_is_not_mounted_from_the_wrong_server(target, cause):
    wanted = Wanted((Volume("data", "other.test", "/data", "/mnt/data"),))
    observed = Observed(table(target), {"data": line(OLD).candidates})
    offered = Finding(Verdict.UNPROVEN, offer=Offer(4))
    findings = dict.fromkeys(plan(wanted, observed).questions, offered)
    (decision,) = plan(wanted, observed._replace(findings=findings)).decisions
    assert (words(decision).cause, bool(decision.action)) == (cause, not cause)
