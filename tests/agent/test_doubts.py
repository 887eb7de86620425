"""A host that has missed one call: what is done before a probe has said whether it is silent."""

from collections import deque
from types import SimpleNamespace

import pytest

from tests.agent.world import Kernel

A, B = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def moves(guest, monkeypatch):
    """Whether each was planned."""
    made, move = [], Kernel.move

    def noted(kernel, moves):
        made.extend(each.planned for each in moves)
        move(kernel, moves)

    monkeypatch.setattr(Kernel, "move", noted)
    guest.serve("data", A)
    guest.want("data", A)
    guest.run()
    return made


def miss_a_call(guest):
    """Runs everything but the probe of A, which is left on its way until `run`."""
    stalls = SimpleNamespace(look=set, unheard=lambda _: {A}, interval=lambda: 0.25, tallies={})
    guest.agent.brand.stalls = stalls
    guest.agent._notice_stalls(guest.now)
    guest.agent.prober.ask()
    held = deque(guest._jobs)
    guest._jobs.clear()
    guest.run(0)
    guest._jobs.extend(held)


def test_a_mount_leaves_a_withdrawn_address_without_waiting_for_the_probe(guest, moves):
    guest.move_server(A, B)
    miss_a_call(guest)
    assert (moves, guest.status("data")["address"]) == ([False], B)
    guest.run()
    assert [kind for _, kind in guest.events()] == ["mounted", "announced", "moved"]


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_stand_by_is_proven_at_once_and_used_only_after_silence(guest, moves, is_gone):
    guest.servers[B], guest.stand_bys = guest.servers[A], {"data": B}
    guest.run()
    if is_gone:
        del guest.servers[A]
    miss_a_call(guest)
    proven = {question.address for question in guest.agent.prober.findings}
    assert (moves, proven) == ([], {A, B})
    guest.run()
    assert (moves, guest.agent.prober.suspects()) == ([False] * is_gone, {})
    assert is_gone or guest.events() == [("data", "mounted")]


def test_a_move_that_waits_for_a_lock_is_not_set_off(guest, moves):
    guest.locked[guest.mounts[0].device] = "a lock is held by app (7)"
    guest.agent.look_again()
    guest.run(0)
    guest.servers[B], guest.names["data"] = dict(guest.servers[A]), B  # a node without the lock
    guest.run()
    miss_a_call(guest)
    guest.run()
    assert (moves, guest.status("data")["state"]) == ([], "blocked")
