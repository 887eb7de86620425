"""Reading back what the sources saved. Anything unexpected raises, so `Store` calls it damaged."""

from typing import Any

from guestinit.sources.budget import Purpose
from guestinit.sources.schedule import Attempt


def number(value: Any) -> float:
    if not isinstance(value, (int, float)) or not 0 <= value < 1e15:
        raise ValueError(value)
    return float(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def texts(value: Any) -> dict[str, str]:
    return {key: text(each) for key, each in value.items()}


def attempt_fields(attempt: Attempt) -> dict[str, object]:
    return {**attempt._asdict(), "purpose": attempt.purpose.value}


def attempt(fields: Any, now: float) -> Attempt:
    if max(number(fields["started"]), number(fields["ended"])) > now:
        raise ValueError("a time in the future would put off every look")
    return Attempt(
        Purpose(fields["purpose"]),
        fields["started"],
        fields["ended"],
        int(number(fields["failures"])),
        number(fields["retry_after"]),
        None if fields["ttl"] is None else number(fields["ttl"]),
    )
