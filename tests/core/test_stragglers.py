"""A connection that a move does not take along makes a mount unprotected, and then blocked."""

import pytest

from guestinit.linux import trunks
from guestinit.linux.repoint.sunrpc import SWITCHES
from guestinit.model import Candidates, Finding, MountTable, Options, Route, Wanted
from guestinit.plan import Observed, plan
from guestinit.status.documents import volume_status
from tests.core.test_plan import AT_A, DATA, SAME, SILENT, A, B, C, live

BY_REDIRECT = AT_A._replace(route=Route("redirect", f"redirected from {A}", A))
UNRESERVED = Options(noresvport=True)


def status(mount, listed, answers: dict[str, Finding], others=()):
    table = MountTable((mount,), trunks={mount.device: others})
    observed = Observed(table, {"data": Candidates((live(listed),))})
    questions = plan(Wanted((DATA,)), observed).questions
    observed = observed._replace(findings={q: answers[q.address] for q in questions})
    (decision,) = plan(Wanted((DATA,)), observed).decisions
    shown = volume_status(decision)
    return shown["state"], bool(shown["unprotected"])


@pytest.mark.parametrize(
    ("listed", "answers", "state"),
    [
        (A, {A: SAME, C: SAME}, "mounted"),
        (A, {A: SAME, C: SILENT}, "blocked"),
        (B, {A: SILENT, B: SAME, C: SILENT}, "moving"),
    ],
)
def test_a_trunk(listed, answers, state):
    assert status(AT_A, listed, answers, others=(C,)) == (state, True)


@pytest.mark.parametrize(
    ("mount", "options", "expected"),
    [
        (BY_REDIRECT, UNRESERVED, ("mounted", True)),
        (BY_REDIRECT._replace(address=B), UNRESERVED, ("blocked", True)),
        (BY_REDIRECT._replace(address=B), Options(), ("mounted", False)),
        (BY_REDIRECT, UNRESERVED._replace(local_locks=True), ("mounted", False)),
        (BY_REDIRECT._replace(version=4), UNRESERVED, ("mounted", False)),
        (AT_A, UNRESERVED, ("mounted", False)),
    ],
)
def test_a_lock_manager_on_an_unreserved_port(mount, options, expected):
    assert status(mount._replace(options=options), mount.address, {mount.address: SAME}) == expected


def test_only_another_address_of_the_same_client_is_a_trunk(tmp_path):
    for switch, addresses in enumerate([(A, A, C), (B, B)]):
        for number, address in enumerate(addresses):
            folder = tmp_path / SWITCHES / f"switch-{switch}/xprt-{number}-tcp"
            folder.mkdir(parents=True)
            (folder / "dstaddr").write_text(f"{address}\n")
    trunked = BY_REDIRECT._replace(version=4, minor_version=2, address=B)
    plain = AT_A._replace(version=4, minor_version=2, address=B, device="0:51")
    assert trunks.find(tmp_path, [trunked, plain, AT_A._replace(device="0:52")]) == {"0:50": (C,)}
