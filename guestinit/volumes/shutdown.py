"""Unmounts our volumes before the network goes, within a time limit and without force."""

import logging
import time
from concurrent import futures
from contextlib import suppress
from functools import partial

from guestinit.brands.base import Brand
from guestinit.errors import GuestinitError
from guestinit.model import Mount, is_beneath
from guestinit.nfs.rpc import Connection
from guestinit.plan import Decision
from guestinit.runtime import child, jobs
from guestinit.volumes.apply import require_uncovered
from guestinit.volumes.claims import Claims

log = logging.getLogger(__name__)

_TIMEOUT = 2


def unmount_all(brand: Brand, claims: Claims, timeout: float) -> list[Decision]:
    """Returns the volumes that had to be left."""
    deadline = time.monotonic() + timeout
    reasons: dict[str, str] = {}
    flushed: set[str] = set()
    begun: dict[str, futures.Future[None]] = {}

    def ours() -> list[Mount]:
        known = claims.by_path
        return [
            m
            for m in brand.observe().nfs
            if m.mountpoint in known and known[m.mountpoint].covers(m)
        ]

    def unmount(mount: Mount) -> None:
        futures.wait(
            [job for path, job in begun.copy().items() if is_beneath(path, mount.mountpoint)]
        )
        try:
            require_uncovered(mount)
            brand.unmount(mount)
        except GuestinitError as error:
            reasons[mount.mountpoint] = str(error)
            # A flush to a dead server cannot be killed, and would hold the shutdown up itself.
            with suppress(GuestinitError, OSError):
                Connection(mount.address, mount.port, _TIMEOUT).close()
                if not mount.covered_by and brand.flush(mount, max(deadline - time.monotonic(), 0)):
                    flushed.add(mount.mountpoint)

    # Deepest first, so that each has started before its parent waits for it.
    for mount in sorted(ours(), key=lambda mount: mount.mountpoint, reverse=True):
        begun[mount.mountpoint] = jobs.submit(partial(unmount, mount))
    futures.wait(begun.values(), max(deadline - time.monotonic(), 0))

    child.kill_all()
    decisions = []
    for mount in ours():
        outcome = "its data is flushed" if mount.mountpoint in flushed else "data may be unwritten"
        name = claims.by_path[mount.mountpoint].name
        reason = f"{reasons.get(mount.mountpoint, 'its server does not answer')}; {outcome}"
        log.warning("%s: left mounted: %s", name, reason)
        left = Decision(name, mount.mountpoint, "unmounting", mount=mount)
        decisions.append(left.because("left mounted", failure=reason))
    return decisions
