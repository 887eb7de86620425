"""The status file, in which each pass leaves its findings for any user to read."""

import os
import time
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime import child
from guestinit.runtime.store import Store
from guestinit.status.documents import Status

FILE = "status.json"
HEARTBEAT = 15  # seconds after which a daemon writes it again, changed or not
_DEAD_AFTER = 4 * HEARTBEAT


class _Stamp(NamedTuple):
    pid: Optional[int]
    written: float


def write(config: Config, machine: Machine, status: Status, daemon: bool) -> None:
    stamp = _Stamp(os.getpid() if daemon else None, time.monotonic())
    Store(config.run_dir, machine.boot).write(FILE, {**status, **stamp._asdict()})


def read(config: Config, machine: Machine) -> Optional[Status]:
    """The status as it was written, with its times brought up to date. `daemon` says whether its
    writer still stands behind it."""
    store = Store(config.run_dir, machine.boot)
    stamp, status = store.read(FILE, _Stamp), store.read(FILE, Status)
    if stamp is None or status is None:
        return None
    elapsed, metadata = time.monotonic() - stamp.written, status["metadata"]
    status["daemon"] = elapsed < _DEAD_AFTER and child.is_alive(stamp.pid or 0)
    status["age"] = round(elapsed, 1)
    if metadata["next_fetch"] is not None:
        metadata["next_fetch"] = round(max(0.0, metadata["next_fetch"] - elapsed), 1)
    if metadata["age"] is not None:
        metadata["age"] = round(metadata["age"] + elapsed, 1)
    return status
