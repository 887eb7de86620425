"""Gives a mount whose handles are dead a successor, in every namespace and bind that shows it."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from guestinit.errors import BusyError, GuestinitError
from guestinit.linux import holders, libc, mounting, views
from guestinit.linux.mountinfo import Line
from guestinit.linux.views import View
from guestinit.model import Mount, Renewal, listed, nfs_source
from guestinit.runtime import child, jobs

log = logging.getLogger(__name__)

_TIMEOUT = 10
_OF_THE_OLD_SERVER = ("addr", "clientaddr", "mountaddr", "mountport", "mountproto", "mountvers")

_visiting = threading.Lock()  # two volumes' views may have one parent, which each changes briefly


def heal(proc: Path, staging: Path, renewal: Renewal) -> None:
    """Raises BusyError, and changes nothing, if a view is in use and its files may be alive."""
    mount = renewal.mount
    with _visiting:
        task = f"looking for the binds of {mount.mountpoint}"
        found = child.call(task, _TIMEOUT, views.find, proc, mount.device)
        if (own := next((v for v in found if _is_at(v, mount)), None)) is None:
            raise GuestinitError(f"{mount.mountpoint} is not a mount that can be replaced")
        spared = {v.place for v in found if any(_is_at(v, other) for other in renewal.spared)}
        chosen = [v for v in found if v.within(mount.export) is not None and v.place not in spared]
        free = [view for view in (own, *chosen) if not view.holds]
        busy = None if renewal.is_dead else child.call(task, _TIMEOUT, views.first_busy, free)
    if busy:
        names = listed([str(each) for each in holders.find(proc, busy.line.mountpoint, _TIMEOUT)])
        raise BusyError(f"{busy} is in use{names and ' by '}{names}")
    # Calls to an address that has gone would wait for ever. To fail them fails the whole device's.
    is_forced = renewal.is_dead and renewal.address != mount.address and chosen == found
    work = partial(_replace_all, renewal, own, _in_order(chosen, own), staging, is_forced)
    jobs.submit(work).result()


def _is_at(view: View, mount: Mount) -> bool:
    """A path through /proc begins at the root of its process, which may have changed that."""
    if not mount.namespace:
        return (view.namespace, view.line.mountpoint) == ("", mount.mountpoint)
    path = mount.mountpoint.partition("/root")[2]
    return view.namespace == mount.namespace and view.line.mountpoint.endswith(path)


def _in_order(chosen: Sequence[View], own: View) -> list[View]:
    """While the volume's own view is stale, the next plan takes up what a kill cut short. So it
    goes last, but for the copies that follow it by propagation. Those always go after theirs."""
    others = [view for view in chosen if view != own]
    others.sort(key=lambda view: "master" in view.parent.propagation)
    copies = [view for view in others if view.place == own.place and view.parent.propagation]
    return [*(view for view in others if view not in copies), own, *copies]


def _replace_all(
    renewal: Renewal, own: View, order: Sequence[View], staging: Path, is_forced: bool
) -> None:
    """For a thread of its own, whose hidden namespace holds the new mount."""
    libc.hide_mounts()
    mount, stage = renewal.mount, mounting.make_stage(staging)
    try:
        _mount(renewal, own.line, stage)
        # Where the fsid has stayed, the kernel gives it the dead files' device and their cache.
        if child.call(f"examining {stage}", _TIMEOUT, libc.cached_stat, stage)[0] == mount.device:
            _mount(renewal, own.line, stage, "nosharecache")
        for view in order:
            forcing = mounting.FORCE_FOR if is_forced and view == own else 0
            given = view, stage, view.within(mount.export), renewal.address, forcing
            try:
                with _visiting:
                    child.call(f"replacing {view}", _TIMEOUT + forcing, views.replace, *given)
            except (GuestinitError, OSError) as error:
                fault = f"{view} was not replaced: {getattr(error, 'strerror', error)}"
                if view == own:
                    raise GuestinitError(fault) from error
                if os.path.exists(f"{view.process}/ns/mnt"):
                    log.warning("%s", fault)
    finally:
        with suppress(GuestinitError, OSError):
            task, address = f"letting go of {mount.device}", own.line.options.get("addr", "")
            child.call(task, _TIMEOUT, views.shed, stage, address)
        with suppress(OSError):
            os.rmdir(stage)


def _mount(renewal: Renewal, old: Line, stage: str, *more: str) -> None:
    """Somebody else's keeps its source and options. mount.nfs would look the name up itself."""
    volume, mount, address, offer = renewal[:4]
    if not volume.is_followed:
        volume = volume._replace(options=(*volume.options, *more))
        return mounting.mount_on(stage, volume, address, offer)
    options = {key: value for key, value in old.options.items() if key not in _OF_THE_OLD_SERVER}
    options |= {"addr": address, "proto": "tcp6" if ":" in address else "tcp"}
    options |= {"mountport": str(offer.mountd_port)} if offer.mountd_port else {}
    words = [*(f"{key}={value}" if value else key for key, value in options.items()), *more]
    # Docker names no host, so such a mount is known by the address that it began with.
    is_known = mount.host or address == mount.first_address
    source = old.source if is_known else nfs_source(mount.first_address, mount.export)
    task, given = f"mounting {source}", (source, stage, old.fstype, ",".join(words))
    try:
        return child.call(task, mounting.MOUNT_TIMEOUT, libc.mount, *given)
    except OSError as error:
        raise GuestinitError(f"cannot mount {source} from {address}: {error.strerror}") from error
