"""A zone shows no address for a mount that was made by name, so any such mount may ride a relay."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Optional

from guestinit.errors import GuestinitError, HungError
from guestinit.model import Finding, Mount, Move, Question, Verdict, Witness, is_address
from guestinit.nfs import confirm
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.server import Server
from guestinit.plan.health import SILENT_AFTER
from guestinit.runtime import child

_TIMEOUT, _CACHE_TIMEOUT = 3, 0.7  # seconds

Describe = Callable[[Mount, str], Optional[Witness]]


def require_proven(move: Move, mounts: Sequence[Mount], describe: Describe) -> None:
    """Each must be known at the new address, or show that it does not use the old one."""
    old = move.mounts[0].address
    for mount in (each for each in mounts if not is_address(each.address)):
        known = Knowledge(cached=partial(_cached, describe, mount))
        there = _ask(move.address, mount, known, _TIMEOUT)
        if there.verdict is Verdict.SAME or (move.is_same_server and there.verdict.is_acceptable):
            continue
        if not _is_apart(mount, old, known):
            raise GuestinitError(
                f"{mount.mountpoint} was mounted by name, and may use {old} too; "
                f"of it, {move.address} says: {there.detail}"
            )


def _is_apart(mount: Mount, address: str, known: Knowledge) -> bool:
    """It works, while this address does not serve it. Its name may have changed, so is no guide."""
    here = _ask(address, mount, known, SILENT_AFTER)
    is_plain = mount.security.flavour == "sys" and not mount.options.obstacle
    speaks_as_we_do = is_plain and here.is_checked
    is_denied = speaks_as_we_do and here.verdict in (Verdict.DIFFERENT, Verdict.REFUSED)
    is_silent = here.verdict is Verdict.SILENT and mount.options.is_tcp
    with suppress(GuestinitError):
        if (is_denied or is_silent) and not mount.covered_by:
            confirm.await_io([Move((mount,), mount.address)])
            return True
    return False


def _ask(address: str, mount: Mount, known: Knowledge, timeout: float) -> Finding:
    question = Question(address, mount.port, "", mount.export, (mount.version,), mount)
    with closing(Server(address, mount.port)) as server:
        return server.answer(question, known, timeout)


def _cached(describe: Describe, mount: Mount, name: str) -> Optional[Witness]:
    with suppress(HungError):
        task = f"describing {mount.mountpoint}/{name}"
        return child.call(task, _CACHE_TIMEOUT, describe, mount, name)
    return None
