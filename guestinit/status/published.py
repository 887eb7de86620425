"""The status file, in which each pass leaves its findings for any user to read."""

import os
import time
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime import child
from guestinit.runtime.store import WRONG_SHAPE, Store, decode
from guestinit.status.documents import Status

FILE = "status.json"
HEARTBEAT = 15  # seconds after which a daemon writes it again, changed or not
_DEAD_AFTER = 4 * HEARTBEAT
_UNLISTED: dict[str, object] = {"servers": {}, "forwards": []}  # by an earlier release
# A volume's fields that the file lacks, if an earlier release wrote it.
_UNSAID = {
    **dict.fromkeys(["stranded_locks", "overdue", "followed"], False),
    **dict.fromkeys(["lost_locks", "pending", "relayed_from", "unprotected"]),
    **dict.fromkeys(["cause", "redirected_from"]),
}


class _Stamp(NamedTuple):
    pid: Optional[int]
    written: float


def write(config: Config, machine: Machine, status: Status, daemon: bool) -> None:
    stamp = _Stamp(os.getpid() if daemon else None, time.monotonic())
    Store(config.run_dir, machine.boot).write(FILE, {**status, **stamp._asdict()})


def read(config: Config, machine: Machine) -> Optional[Status]:
    """The status as it was written, with its times brought up to date. `daemon` says whether its
    writer still stands behind it."""
    fields = Store(config.run_dir, machine.boot).read(FILE, dict) or {}
    try:
        volumes = [{**_UNSAID, **volume} for volume in fields["volumes"]]
        status: Status = decode(Status, {**_UNLISTED, **fields, "volumes": volumes})
        stamp: _Stamp = decode(_Stamp, fields)
    except WRONG_SHAPE:
        return None
    elapsed, metadata = time.monotonic() - stamp.written, status["metadata"]
    status["daemon"] = elapsed < _DEAD_AFTER and child.is_alive(stamp.pid or 0)
    status["age"] = round(elapsed, 1)
    if metadata["next_fetch"] is not None:
        metadata["next_fetch"] = round(max(0.0, metadata["next_fetch"] - elapsed), 1)
    if metadata["age"] is not None:
        metadata["age"] = round(metadata["age"] + elapsed, 1)
    return status
