"""Starts the worker process, and collects what it has to say."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

from guestinit.addresses.linux import steps
from guestinit.addresses.model import Failure, Network
from guestinit.errors import GuestinitError
from guestinit.runtime import child

K = TypeVar("K")

WORKER = "guestinit.addresses.linux.worker:main"
_READER = "guestinit.addresses.linux.worker:observe"
_WORKER_TIME = 30


def observe() -> Network:
    return cast(Network, child.call_fresh("reading addresses", _WORKER_TIME, _READER, None))


def perform(scripts: Mapping[K, Sequence[steps.Step]]) -> dict[K, Failure]:
    """The failures. A script stops at its first."""
    try:
        work = [*scripts.values()]
        errors = child.call_fresh("changing addresses", _WORKER_TIME, WORKER, work) if work else []
    except GuestinitError as error:
        errors = [str(error)] * len(scripts)
    return {key: Failure(error) for key, error in zip(scripts, errors) if error}
