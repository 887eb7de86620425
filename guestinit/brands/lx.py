"""An LX zone: Linux's system calls and /proc, on an illumos kernel."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from errno import EBUSY
from pathlib import Path

from guestinit.brands import lx_locks, wiring
from guestinit.brands.zone import Line, Zone
from guestinit.errors import BusyError, GuestinitError
from guestinit.illumos import mnttab
from guestinit.linux import holders, mountinfo
from guestinit.model import Check, Holder, Machine, Mount, MountTable, Volume
from guestinit.runtime import child

# The only flag that LX takes. It refuses MNT_DETACH, and UMOUNT_NOFOLLOW too.
_MNT_FORCE = 1
_libc = ctypes.CDLL(None, use_errno=True)


class Lx(Zone):
    name = "lx"
    address_backend = "none"  # netlink is read-only here
    versions = (3, 4)  # the platform always mounts with 3
    native = "native"
    # What the platform itself mounts with. It needs no Linux NFS package.
    mount_command = ("usr/lib/fs/nfs/mount",)

    def machine(self) -> Machine:
        uptime = float(self._read("proc/uptime").split()[0])  # the zone's, not its host's
        boot = self._read("proc/sys/kernel/random/boot_id").strip()
        return Machine(self._zone_name(), boot, max(round(time.monotonic() - uptime), 0))

    def holders(self, mount: Mount) -> Sequence[Holder]:
        # Here even readlink may ask the server, to check the path that the kernel remembers.
        return holders.find(self.root / "proc", mount.mountpoint, self.lookup_timeout)

    def checks(self) -> Sequence[Check]:
        locks = lx_locks.check(self.root, bool(self._locking()))
        return [*super().checks(), locks, *wiring.checks(self.root)]

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        ours = {volume.mountpoint for volume in volumes}
        mounts = [mount for mount in self._locking() if mount.mountpoint in ours]
        if mounts and (helper := lx_locks.helper(self.root)) and not lx_locks.is_running(self.root):
            lx_locks.start(helper, mounts[-1], self._scratch, self._unmount_scratch)

    def observe(self) -> MountTable:
        table = super().observe()
        return table._replace(nfs=tuple(m for m in table.nfs if m.mountpoint != str(self._scratch)))

    @property
    def _scratch(self) -> Path:
        return self.config.run_dir.resolve() / "lockd"

    def _unmount_scratch(self) -> None:
        for mount in super().observe().nfs:
            if mount.mountpoint == str(self._scratch):
                self._detach(mount, force=False)

    def _locking(self) -> list[Mount]:
        """The mounts whose locks go to their server."""
        local = {line.mountpoint for line in self._lines() if {"llock", "nolock"} & {*line.options}}
        return [mount for mount in self.observe().nfs if mount.mountpoint not in local]

    def _lines(self) -> Sequence[Line]:
        # To write mountinfo, LX looks up every mountpoint: it can wait on a dead server, and
        # leaves out a stale mount. The native table does neither, but counts only if it is the
        # kernel's own, which lists itself.
        with contextlib.suppress(GuestinitError):
            lines = mnttab.parse(self._read("etc/mnttab"))
            if any((line.mountpoint, line.fstype) == ("/etc/mnttab", "mntfs") for line in lines):
                return lines
        return mountinfo.parse(self._read("proc/self/mountinfo"))

    def _detach(self, mount: Mount, force: bool) -> None:
        def detach() -> int:
            failed = _libc.umount2(os.fsencode(mount.mountpoint), _MNT_FORCE if force else 0)
            return ctypes.get_errno() if failed else 0

        task = f"{'forcibly ' if force else ''}unmounting {mount.mountpoint}"
        errno = child.call(detach, self.unmount_timeout, task)
        if errno == EBUSY:
            raise BusyError(f"{mount.mountpoint} is in use")
        if errno:
            raise GuestinitError(f"cannot unmount {mount.mountpoint}: {os.strerror(errno)}")
