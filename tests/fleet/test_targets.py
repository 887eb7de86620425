"""What a fleet may cost the services, and how soon it recovers."""

from functools import partial

import pytest

from tests.fleet.guests import CLOUDAPI, Guestinit, Poller, dns_bound
from tests.fleet.world import SCENARIOS, THROUGH_CLOUDAPI, World


def test_an_idle_guest_fetches_at_most_once_a_minute():
    assert 0.8 < World(SCENARIOS["steady"], Guestinit, 100).fetches_per_guest_minute() <= 1


@pytest.mark.parametrize("loop", ["reboots", "refreshes"])
def test_a_loop_gets_two_fetches_a_minute_at_most_and_is_not_starved(loop):
    assert 1 <= World(SCENARIOS[loop], Guestinit, 30).fetches_per_guest_minute() <= 2
    assert World(SCENARIOS[loop], partial(Poller, 60), 30).fetches_per_guest_minute() >= 12


def test_the_end_of_an_outage_brings_no_stampede():
    world = World(SCENARIOS["outage"], Guestinit, 1000)
    peak, mean = world.load("metadata")
    assert peak <= 3 * mean
    assert world.recovery()[1] <= 120


@pytest.mark.parametrize("move", ["move", "rename"])
def test_every_guest_hears_of_a_move_within_a_third_of_its_length(move):
    assert World(SCENARIOS[move], Guestinit, 100).recovery()[1] < 20 / 3


def test_a_fleet_that_loses_a_volume_keeps_to_the_bound_on_dns_and_does_not_fall_into_step():
    world = World(SCENARIOS["lost"], Guestinit, 200)
    assert max(world.queries.values()) <= dns_bound(620)
    late = [world.requests["authority"][second] for second in range(420, 900)]
    assert 0 < max(late) <= 2 * sum(late) / len(late)
    assert world.recovery()[1] < 5


def test_cloudapi_never_throttles_thirty_guests():
    world = World(THROUGH_CLOUDAPI, Guestinit, 30)
    assert world.throttled == 0
    assert world.recovery()[1] < CLOUDAPI.refill
