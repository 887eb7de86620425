"""Starts the worker process, and collects what it has to say."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Optional

from guestinit import child
from guestinit.addresses.linux import steps
from guestinit.addresses.model import IP, Failure
from guestinit.errors import GuestinitError

WORKER = "from guestinit.addresses.linux import worker; worker.main(sys.argv[1:])"
_WORKER_TIME = 30


def perform_each(scripts: Mapping[IP, Sequence[steps.Step]]) -> dict[IP, Failure]:
    errors = perform(list(scripts.values()))
    return {ip: Failure(error) for ip, error in zip(scripts, errors) if error}


def perform(scripts: Sequence[Sequence[steps.Step]]) -> list[Optional[str]]:
    """Each script's failure, if it had one. A script stops at its first."""
    if not scripts:
        return []
    # It finds modules where we do, and never in the current directory.
    program = f"import sys; sys.path[:] = {[p for p in sys.path if p]!r}\n{WORKER}"
    argv = [sys.executable, "-I", "-c", program, *map(json.dumps, scripts)]
    try:
        result = child.run(argv, _WORKER_TIME, "changing addresses")
        last = result.output.rpartition("\n")[2]
        for line in result.output.splitlines():
            if line.startswith(("[null", '["cannot')):
                return list(json.loads(line))
        reason = f"changing addresses failed: {last or 'the process was killed'}"
    except GuestinitError as error:
        reason = str(error)
    return [reason] * len(scripts)
