from random import Random

import pytest

from guestinit.config import MetadataSettings
from guestinit.sources.budget import Purpose
from guestinit.sources.schedule import DNS_PACE, Attempt, Schedule, metadata_pace

METADATA = metadata_pace(MetadataSettings())


def gaps(attempt, trouble=None, pace=METADATA):
    """The least and greatest wait after this attempt, over many guests."""
    schedule, waits = Schedule(pace, Random(1)), []
    for _ in range(500):
        schedule.attempted(attempt)
        waits.append(schedule.next(trouble) - attempt.ended)
    return pytest.approx((min(waits), max(waits)), rel=0.02, abs=0.5)


def test_polls_are_jittered_and_a_boot_scatters_them():
    assert gaps(Attempt(Purpose.ROUTINE, 9, 9)) == (60, 72)
    assert gaps(Attempt(Purpose.BOOT, 9, 9)) == (30, 90)


def test_new_trouble_is_looked_into_at_once_even_during_a_backoff():
    assert gaps(Attempt(Purpose.ROUTINE, 9, 9, failures=20), trouble=9.001) == (0, 0)


@pytest.mark.parametrize(("silence", "gap"), [(0, 1), (40, 10), (80, 20)])
def test_recovery_slows_to_a_quarter_of_the_silence(silence, gap):
    assert gaps(Attempt(Purpose.RECOVERY, silence, silence), trouble=0) == (gap, gap * 1.2)


@pytest.mark.parametrize(("silence", "gap"), [(0, 0.3), (24, 2), (86400, 4)])
def test_dns_is_asked_more_often_unless_it_fails(silence, gap):
    attempt = Attempt(Purpose.RECOVERY, silence, silence, ttl=300)
    assert gaps(attempt, trouble=0, pace=DNS_PACE) == (gap, gap * 1.2)
    assert gaps(attempt._replace(failures=9), trouble=0, pace=DNS_PACE) == (gap, 15)


@pytest.mark.parametrize(("took", "rest"), [(0, 4), (1, 3), (10, 2)])
def test_the_gap_runs_from_a_looks_start_and_leaves_a_slow_service_a_rest(took, rest):
    schedule = Schedule(DNS_PACE, Random(1))
    schedule.attempted(Attempt(Purpose.RECOVERY, 100, 100 + took, ttl=300))
    assert rest <= schedule.next(trouble=0) - schedule.last.ended <= rest + 0.8


@pytest.mark.parametrize(("failures", "cap"), [(1, 2), (4, 16), (5000, 120)])
def test_backoff_has_full_jitter_and_a_cap(failures, cap):
    assert gaps(Attempt(Purpose.ROUTINE, 9, 9, failures)) == (0, cap)


def test_a_ttl_counts_as_five_seconds_at_least():
    assert gaps(Attempt(Purpose.ROUTINE, 9, 9, ttl=0), pace=DNS_PACE) == (5, 6)


def test_retry_after_binds_commands_and_recovery():
    schedule = Schedule(METADATA, Random(1))
    schedule.attempted(Attempt(Purpose.ROUTINE, 9, 9, failures=1, retry_after=300))
    schedule.ask(Purpose.COMMAND, 10)
    assert (schedule.due(308, trouble=10), schedule.asked(308)) == (None, False)
    assert schedule.due(370, trouble=10) is Purpose.COMMAND
