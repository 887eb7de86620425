"""The request budget's arithmetic: a token bucket that outlives processes and boots.

Every fetch costs a token and none is ever lent, so any T seconds hold at most
`burst + T / refill` fetches. The rest only decides who may take the last tokens.
"""

from enum import Enum
from typing import NamedTuple

from guestinit.model import Machine

RESERVE = 2  # tokens that the daemon leaves for boots and commands
ROUNDING = 1e-9


class Purpose(Enum):
    BOOT = "boot"
    COMMAND = "command"
    RECOVERY = "recovery"
    ROUTINE = "routine"


class Limit(NamedTuple):
    burst: int
    refill: float


class Bucket(NamedTuple):
    """It is stored as it is, by these names."""

    tokens: float
    boot: str
    at: float  # the monotonic time, in that boot, up to which it has been credited
    since_command: float  # credited seconds since a command's fetch
    since_fetch: float  # and since anybody's
    spare: float  # tokens that anybody may spend
    machine: str


def full(limit: Limit, machine: Machine, now: float) -> Bucket:
    return Bucket(
        limit.burst, machine.boot, now, limit.refill, 2 * limit.refill, 0, machine.identity
    )


def single(machine: Machine, now: float) -> Bucket:
    """What is left when the real balance cannot be known, or cannot be recorded."""
    return Bucket(1, machine.boot, now, 0, 0, 1, machine.identity)


def credit(bucket: Bucket, limit: Limit, machine: Machine, now: float) -> Bucket:
    """Another boot's clock means nothing in this one, so only uptime is known to have passed."""
    elapsed = max(0.0, now - (bucket.at if bucket.boot == machine.boot else machine.started))
    return bucket._replace(
        tokens=min(limit.burst, bucket.tokens + elapsed / limit.refill),
        boot=machine.boot,
        at=now,
        since_command=bucket.since_command + elapsed,
        since_fetch=bucket.since_fetch + elapsed,
    )


def wait(bucket: Bucket, limit: Limit, purpose: Purpose, cost: float = 1) -> float:
    """Seconds until this purpose may fetch, if nobody else does. 0 means now."""

    def leaving(tokens: float) -> float:
        # A tiny bucket cannot hold much back, or it would never grant anything.
        return (min(tokens, limit.burst - 1) + cost - bucket.tokens) * limit.refill

    if purpose is Purpose.BOOT or bucket.spare + ROUNDING >= cost:
        seconds = leaving(0)
    elif purpose is Purpose.RECOVERY:
        seconds = leaving(RESERVE)
    elif purpose is Purpose.COMMAND:
        paced = max(leaving(0), cost * limit.refill - bucket.since_command)
        seconds = min(leaving(limit.burst / 2), paced)
    else:
        # Below half, polling takes every other token, so that a short interval cannot empty it.
        paced = max(leaving(RESERVE), 2 * cost * limit.refill - bucket.since_fetch)
        seconds = min(leaving(max(RESERVE, limit.burst / 2)), paced)
    return seconds if seconds > ROUNDING else 0


def spend(bucket: Bucket, purpose: Purpose, cost: float = 1) -> Bucket:
    return bucket._replace(
        tokens=max(0.0, bucket.tokens - cost),
        spare=max(0.0, bucket.spare - cost),
        since_command=0 if purpose is Purpose.COMMAND else bucket.since_command,
        since_fetch=0,
    )
