"""Waiting with a deadline, and saying what the lab is busy with."""

import sys
import time


class LabError(Exception):
    """The lab could not do what a test asked of it."""


def say(message):
    print(f"lab: {message}", file=sys.stderr, flush=True)


def wait_until(condition, what="a condition", timeout=60, every=0.1):
    """Returns the first true value of `condition()`. `what` may be a function, asked on failure."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(every)
