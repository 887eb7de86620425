"""When to look at a source next. It reads no clock, so a simulation can drive it as it is."""

import math
from random import Random
from typing import NamedTuple, Optional

from guestinit.config import CloudApiSettings, MetadataSettings
from guestinit.runtime.backoff import doubling, in_proportion
from guestinit.sources.budget import Limit, Purpose

JITTER = 0.2
FIRST_BACKOFF = 2.0
JUST_FETCHED = 5.0  # a daemon that starts this soon after a fetch does not repeat it
MIN_TTL = 5.0
DNS_LIMIT = Limit(burst=100, refill=2)  # a token buys one lookup of every name


class Pace(NamedTuple):
    interval: float  # between looks while all is well; infinite for a source that is never polled
    shortest: float  # bounds on the gap between looks while a volume is in trouble
    longest: float
    floor: float = 0  # the least time for which a failure is remembered while all is well
    share: float = 1 / 4  # of the trouble's length, which the gap is between those bounds
    patience: float = 0  # the longest gap after failures, if that is more than `longest`


DNS_PACE = Pace(MIN_TTL, shortest=0.3, longest=4, floor=MIN_TTL, share=1 / 12, patience=15)
AUTHORITY_GAP = 1.5  # the least time between questions to a name's own servers


def metadata_pace(settings: MetadataSettings) -> Pace:
    return Pace(settings.interval, min(1, settings.interval), settings.interval)


def cloudapi_pace(settings: CloudApiSettings, interval: float) -> Pace:
    # A look each second would empty this small bucket before any server had finished moving.
    shortest = max(1, settings.refill / 12)
    return Pace(math.inf, shortest, max(shortest, interval))


class Attempt(NamedTuple):
    """The latest look at a source, by whichever process."""

    purpose: Purpose
    started: float
    ended: float
    failures: int = 0  # in a row, this one included
    retry_after: float = 0
    ttl: Optional[float] = None  # replaces the interval


class Schedule:
    def __init__(self, pace: Pace, random: Random) -> None:
        self.pace = pace
        self.last: Optional[Attempt] = None
        self._random = random
        self._draw = 0.0  # drawn once for each attempt, so that `next` is repeatable
        self._answered = False
        self._asked: dict[Purpose, float] = {}
        self._refused: dict[Purpose, float] = {}

    def ask(self, purpose: Purpose, now: float) -> None:
        """Wants one look, whatever the backoff. If the budget refuses, it is put off, not lost."""
        self._asked[purpose] = now
        self._refused.pop(purpose, None)

    def resume(self, now: float) -> None:
        """A daemon starts: it looks now, unless `boot` or its own last run has just done so."""
        last = self.last
        if last is None:
            self.ask(Purpose.BOOT, now)
        elif not (last.failures or last.purpose is Purpose.BOOT or now - last.ended < JUST_FETCHED):
            self.ask(Purpose.ROUTINE, now)

    def attempted(self, attempt: Attempt) -> None:
        """It settles what was asked before it started."""
        self.last = attempt
        self._draw = self._random.random()
        self._answered |= not attempt.failures
        self.settle(attempt.started)

    def settle(self, until: float) -> None:
        self._asked = {purpose: at for purpose, at in self._asked.items() if at > until}

    def refused(self, purpose: Purpose, now: float, wait: float) -> None:
        """Buckets that emptied together refill together, so the next try is scattered."""
        if self.last and self.last.failures and purpose is not Purpose.COMMAND:
            spread = wait
        elif purpose is Purpose.ROUTINE:
            spread = self.pace.longest / 2
        else:
            spread = min(wait, 10) * JITTER
        self._refused[purpose] = now + wait + spread * self._random.random()

    def next(self, trouble: Optional[float] = None) -> float:
        """`trouble` is when the latest trouble that still lasts began."""
        return min(at for at, _ in self._looks(trouble))

    def due(self, now: float, trouble: Optional[float] = None) -> Optional[Purpose]:
        return next((purpose for at, purpose in self._looks(trouble) if at <= now), None)

    def asked(self, now: float) -> bool:
        """Whether somebody waits for a look that nothing holds back."""
        return any(self._allowed(at, purpose) <= now for purpose, at in self._asked.items())

    def _looks(self, trouble: Optional[float]) -> list[tuple[float, Purpose]]:
        """Every reason to look, the most urgent first."""
        looks = [(at, purpose) for purpose, at in self._asked.items()]
        if trouble is not None:
            looks.append((self._recovery(trouble), Purpose.RECOVERY))
        looks.append(self._routine())
        return [(self._allowed(at, purpose), purpose) for at, purpose in looks]

    def _allowed(self, at: float, purpose: Purpose) -> float:
        if self.last and self.last.retry_after:
            at = max(at, self.last.ended + self.last.retry_after * self._jitter)
        return max(at, self._refused.get(purpose, at))

    @property
    def _jitter(self) -> float:
        return 1 + JITTER * self._draw

    def _backoff(self, failures: int, times: int = 1) -> float:
        cap = times * max(self.pace.longest, self.pace.patience)
        return self._draw * doubling(failures, FIRST_BACKOFF, cap)

    def _routine(self) -> tuple[float, Purpose]:
        last, pace = self.last, self.pace
        if last is None or pace.interval == math.inf:
            return math.inf, Purpose.ROUTINE
        if last.failures:
            # Capped so that a failing service sees, on average, what a healthy one does.
            gap = pace.floor + self._backoff(last.failures, 2)
            return last.ended + gap, Purpose.ROUTINE if self._answered else Purpose.RECOVERY
        if last.ttl is not None:
            gap = max(pace.floor, last.ttl) * self._jitter
        elif last.purpose is Purpose.ROUTINE:
            gap = pace.interval * self._jitter
        else:
            # A whole fleet boots or recovers in step: scatter it over one interval.
            gap = pace.interval * (0.5 + self._draw)
        return last.ended + gap, Purpose.ROUTINE

    def _recovery(self, since: float) -> float:
        last, pace = self.last, self.pace
        if last is None or (last.started < since and last.purpose is Purpose.ROUTINE):
            return since
        if last.started < since:
            # Volumes that fail one after another must not cost a look each.
            return max(since, last.started + pace.shortest)
        gap = in_proportion(last.ended - since, pace.shortest, pace.longest, pace.share)
        gap *= self._jitter
        if last.failures:
            return last.ended + max(gap, self._backoff(last.failures))
        # From its start, or a move would wait for the looks as well. A slow service still rests.
        return max(last.started + gap, last.ended + gap / 2)
