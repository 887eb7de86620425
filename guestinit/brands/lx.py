"""An LX zone: Linux's system calls and /proc, on an illumos kernel."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from errno import EBUSY

from guestinit import child
from guestinit.brands import wiring
from guestinit.brands.zone import Line, Zone
from guestinit.errors import BusyError, GuestinitError
from guestinit.illumos import mnttab
from guestinit.linux import holders, mountinfo
from guestinit.model import Check, Holder, Machine, Mount

# The only flag that LX takes. It refuses MNT_DETACH, and UMOUNT_NOFOLLOW too.
_MNT_FORCE = 1
_libc = ctypes.CDLL(None, use_errno=True)


class Lx(Zone):
    name = "lx"
    address_backend = "none"  # netlink is read-only here
    native = "native"
    # What the platform itself mounts with. It needs no Linux NFS package.
    mount_command = ("usr/lib/fs/nfs/mount",)

    def machine(self) -> Machine:
        uptime = float(self._read("proc/uptime").split()[0])  # the zone's, not its host's
        boot = self._read("proc/sys/kernel/random/boot_id").strip()
        return Machine(self._zone_name(), boot, max(round(time.monotonic() - uptime), 0))

    def holders(self, mount: Mount) -> Sequence[Holder]:
        # Here even readlink may ask the server, to check the path that the kernel remembers.
        try:
            return child.call(
                lambda: holders.holders(self.root / "proc", mount.mountpoint),
                self.lookup_timeout,
                f"finding the users of {mount.mountpoint}",
            )
        except (GuestinitError, OSError):
            return []

    def checks(self) -> Sequence[Check]:
        return [*super().checks(), *wiring.checks(self.root)]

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
