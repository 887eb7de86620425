"""Starts the worker process, and collects what it has to say."""

from collections.abc import Mapping, Sequence
from typing import Optional

from guestinit.addresses.linux import steps
from guestinit.addresses.model import IP, Failure
from guestinit.errors import GuestinitError
from guestinit.runtime import child

WORKER = "guestinit.addresses.linux.worker:main"
_WORKER_TIME = 30


def perform_each(scripts: Mapping[IP, Sequence[steps.Step]]) -> dict[IP, Failure]:
    errors = perform(list(scripts.values()))
    return {ip: Failure(error) for ip, error in zip(scripts, errors) if error}


def perform(scripts: Sequence[Sequence[steps.Step]]) -> list[Optional[str]]:
    """Each script's failure, if it had one. A script stops at its first."""
    if not scripts:
        return []
    try:
        return list(child.call_fresh(WORKER, scripts, _WORKER_TIME, "changing addresses"))
    except GuestinitError as error:
        return [str(error)] * len(scripts)
