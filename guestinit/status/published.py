"""The status file, in which each pass leaves its findings for any user to read."""

import os
import time
from typing import Any, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.store import Store
from guestinit.status import documents
from guestinit.status.documents import Document

FILE = "status.json"
HEARTBEAT = 15  # seconds after which a daemon writes it again, changed or not
_DEAD_AFTER = 4 * HEARTBEAT


def write(config: Config, machine: Machine, document: Document, daemon: bool) -> None:
    stamp = {"pid": os.getpid() if daemon else None, "written": time.monotonic()}
    Store(config.run_dir, machine.boot, durable=False).write(FILE, document | stamp, public=True)


def read(config: Config, machine: Machine) -> Optional[Document]:
    """The status as it was written, with its times brought up to date. `daemon` says whether its
    writer still stands behind it."""
    return Store(config.run_dir, machine.boot).read(FILE, _decode)


def _decode(stored: Any) -> Document:
    """Raises if anything that is used is missing or of the wrong kind."""
    elapsed = time.monotonic() - float(stored["written"])
    metadata = {field: stored["metadata"][field] for field in ("age", "budget", "error")}
    due = stored["metadata"]["next_fetch"]
    metadata["next_fetch"] = None if due is None else round(max(0.0, due - elapsed), 1)
    if metadata["age"] is not None:
        metadata["age"] = round(metadata["age"] + elapsed, 1)
    return documents.status(
        str(stored["brand"]),
        elapsed < _DEAD_AFTER and _is_alive(int(stored["pid"] or 0)),
        round(elapsed, 1),
        volumes=[
            {field: v[field] for field in documents.VolumeStatus._fields} for v in stored["volumes"]
        ],
        addresses=[{**a, "state": a["state"]} for a in stored["addresses"]],
        problems=[{"subject": p["subject"], "message": p["message"]} for p in stored["problems"]],
        metadata=metadata,
        sources={name: {**source} for name, source in stored["sources"].items()},
    )


def _is_alive(pid: int) -> bool:
    if pid <= 0:
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True
