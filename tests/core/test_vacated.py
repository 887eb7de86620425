"""Which addresses count as vacated, which new mounts of them may pass, and what the status says."""

import struct

import pytest

from guestinit.linux import bpf, btf, gate
from guestinit.linux.gatecode import VACATED
from guestinit.model import (
    ANY_SOURCE,
    FOLLOWED,
    Candidate,
    Candidates,
    Finding,
    Mount,
    MountTable,
    Move,
    Route,
    Vacancy,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Observed, plan
from guestinit.plan.vacated import Occupant, admitted
from guestinit.status.sentences import words

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"
UNMOVED = Mount("/mnt/data", "/data", A, "0:50", first_address=A, route=Route("repoint", A), host=A)
REPOINTED = UNMOVED._replace(address=B, route=Route("repoint", f"moved from {A}"))
REDIRECTED = UNMOVED._replace(address=B, route=Route("redirect", f"redirected from {A}", A))
SIBLING = REPOINTED._replace(mountpoint="/mnt/logs", export="/logs", device="0:51")
DATA = Volume("data", "files.example.test", "/data", "/mnt/data")


@pytest.mark.parametrize(
    ("mount", "expected"),
    [
        (UNMOVED, {}),
        (UNMOVED._replace(route=Route("redirect", f"redirected from {A}", A)), {}),
        (UNMOVED._replace(route=UNMOVED.route._replace(condition="torn")), {A: {VACATED}}),
        (REPOINTED, {A: {VACATED, A}}),
        (REPOINTED._replace(route=REPOINTED.route._replace(condition="torn")), {A: {VACATED}}),
        (REPOINTED._replace(mountpoint=""), {A: {VACATED, A}}),
        (REDIRECTED, {A: {VACATED}}),
        (REPOINTED._replace(address=C), {A: {VACATED, A}}),
        (
            UNMOVED._replace(address=C, route=Route("redirect", f"redirected from {B}", B)),
            {A: {VACATED, A}, B: {VACATED}},
        ),
    ],
)
def test_every_address_that_leads_elsewhere_is_closed(mount, expected):
    found = gate.vacated([mount])
    assert {at: gate.standing_words(at, moved) for at, moved in found.items()} == expected


def test_a_mount_that_was_made_after_the_proof_is_noticed():
    move = Move((UNMOVED,), B)
    late = UNMOVED._replace(mountpoint="/mnt/late", device="0:60")
    bound = UNMOVED._replace(mountpoint="/srv/view")
    elsewhere = late._replace(address=C, first_address=C, route=Route("repoint", C))
    assert gate.newcomer([move], [UNMOVED, bound, elsewhere]) is None
    assert gate.newcomer([move], [UNMOVED, bound, late]) == late


@pytest.mark.parametrize(
    ("occupant", "host", "ours", "expected"),
    [
        (Occupant.SAME, A, {"/mnt/data"}, {ANY_SOURCE}),
        (Occupant.OTHER, A, set(), set()),
        (Occupant.NOBODY, A, set(), {f"{A}:/data", f"{A}:/data/"}),
        (Occupant.NOBODY, "", set(), {":/data", ":/data/"}),
        (Occupant.NOBODY, A, {"/mnt/data"}, set()),
        (Occupant.NOBODY, "files.example.test", set(), set()),
    ],
)
def test_only_a_mount_that_can_mean_no_other_server_may_pass(occupant, host, ours, expected):
    vacancy = Vacancy(A, (REPOINTED._replace(host=host),))
    assert admitted(vacancy, occupant, frozenset(ours)) == expected


def decide(volume=DATA, mounts=(REPOINTED,), listed=B, unguarded="", reoccupied=(A,)):
    table = MountTable(mounts, vacancies=(Vacancy(A, mounts, unguarded),))
    candidates = {volume.name: Candidates((Candidate(listed, "dns"),))}
    observed = Observed(table, candidates, reoccupied=frozenset(reoccupied))
    answers = {A: Finding(Verdict.DIFFERENT, "another volume"), B: Finding(Verdict.SAME)}
    for _ in range(2):
        questions = plan(Wanted((volume,)), observed).questions
        observed = observed._replace(findings={q: answers[q.address] for q in questions})
    return plan(Wanted((volume,)), observed).decisions[0]


def test_nothing_is_said_of_an_address_that_nobody_has():
    decision = decide(reoccupied=())
    assert (decision.state, words(decision).reason, words(decision).step) == ("mounted", None, None)


@pytest.mark.parametrize(
    ("volume", "mounts", "step"),
    [
        (DATA, (REPOINTED,), "guestinit remount data"),
        (
            DATA,
            (REPOINTED, SIBLING._replace(mountpoint="/mnt/data/logs", export="/data/logs")),
            "guestinit remount data",
        ),
        (
            DATA,
            (REPOINTED, SIBLING),
            "stop guestinit, unmount /mnt/data, /mnt/logs, and start it again",
        ),
        (
            DATA._replace(origin=FOLLOWED),
            (REPOINTED,),
            f"unmount /mnt/data, and only then mount again from {B}",
        ),
    ],
)
def test_the_status_gives_the_cause_and_the_way_out(volume, mounts, step):
    decision = decide(volume, mounts)
    assert (decision.state, words(decision).step) == ("mounted", step)
    assert f"a new mount of {A} that would reach {B} is refused" in words(decision).reason


def test_without_a_gate_a_mount_that_went_astray_is_not_blamed_on_its_name():
    decision = decide(DATA._replace(origin=FOLLOWED), listed=A, unguarded="this kernel has no BTF")
    assert decision.state == "blocked" and words(decision).step.startswith("unmount /mnt/data")
    assert (
        f"reaches {B} instead" in words(decision).reason
        and "correct dns" not in words(decision).reason
    )


def test_a_jump_counts_instructions_from_the_next():
    code = [*bpf.if_null(bpf.R0, "end"), *bpf.leave(-1), "end", *bpf.leave(0)]
    assert bpf.assemble(code).hex(" ", 8).split() == [
        "1500020000000000",
        "b7000000ffffffff",
        "9500000000000000",
        "b700000000000000",
        "9500000000000000",
    ]


def test_types_are_found_in_the_kernel_and_in_a_module_that_borrows_its_strings(tmp_path):
    def write(name, strings, *words):
        types = struct.pack(f"={len(words)}I", *words)
        header = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(strings))
        (tmp_path / name).write_bytes(header + types + strings)

    integer, function = (1, 1 << 24, 4, 32), (10, 12 << 24, 1)
    write("vmlinux", b"\0int\0size\0hook\0", *integer, *function)
    write("nfs", b"server\0", 15, 4 << 24 | 2, 16, 1, 1, 0, 5, 1, 64)
    found = btf.look_up(tmp_path, ["nfs", "absent"], ["hook", "server.size", "server.other"])
    assert found == {"hook": 2, "server.size": 8}
