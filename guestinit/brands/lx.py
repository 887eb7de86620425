"""An LX zone: Linux's system calls and /proc, on an illumos kernel."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from guestinit.brands import wiring
from guestinit.brands.zone import Zone
from guestinit.errors import GuestinitError
from guestinit.illumos import connections
from guestinit.linux import holders, libc, mountinfo, mounting
from guestinit.linux.mountinfo import Line
from guestinit.model import Check, Holder, Machine, Mount, MountTable, Volume, nfs_source
from guestinit.nfs import rpc
from guestinit.runtime.store import read_text


class Lx(Zone):
    name = "lx"
    address_backend = "none"  # netlink is read-only here
    versions = (3, 4)  # the platform always mounts with 3
    native = "native"
    # What the platform itself mounts with. It needs no Linux NFS package.
    mount_command = ("usr/lib/fs/nfs/mount",)
    end_connections = staticmethod(connections.provoke)

    def machine(self) -> Machine:
        uptime = float(self._read("proc/uptime").split()[0])  # the zone's, not its host's
        boot = self._read("proc/sys/kernel/random/boot_id").strip()
        return Machine(self._zone_name(), boot, max(round(time.monotonic() - uptime), 0))

    def holders(self, mount: Mount) -> Sequence[Holder]:
        # Here even readlink may ask the server, to check the path that the kernel remembers.
        return holders.find(self.root / "proc", mount.mountpoint, self.lookup_timeout)

    def checks(self) -> Sequence[Check]:
        locks = Check("lock manager", True, "lx_lockd is running, or no mount needs it")
        if self._locking(self.observe()) and not self._has_lockd():
            has_program = mounting.program(self.root)
            fix = "start rpcbind" if has_program else mounting.PROGRAM_FIX
            detail = "lx_lockd is not running, so NFS locks fail"
            locks = Check("lock manager", True, detail, f"{fix}, then restart guestinit", True)
        return [*super().checks(), locks, *wiring.checks(self.root)]

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        """NFS locks fail until the kernel has started lx_lockd, which it does after a mount by
        Linux's mount.nfs and not by the native program. So one export is mounted that way too."""
        super().tidy(volumes, table)
        mounting.clear(self.staging, self._table().nfs)
        ours = {volume.mountpoint for volume in volumes}
        locking = {m.address: m for m in self._locking(table) if m.mountpoint in ours}
        is_lacking = locking and mounting.program(self.root) and not self._has_lockd()
        # mount.nfs would wait long for a silent server, and a `refresh` for it.
        if is_lacking and (mount := next(filter(_is_up, locking.values()), None)):
            source = nfs_source(mount.address, mount.export)
            options = f"ro,nosuid,nodev,noexec,retry=0,vers={mount.version},port={mount.port}"
            try:
                with mounting.staged(source, options, self.staging, self.root):
                    pass
            except GuestinitError as error:
                raise GuestinitError(f"NFS locks will fail without lx_lockd: {error}") from error

    def _has_lockd(self) -> bool:
        processes = holders.processes(self.root / "proc")
        return any(read_text(Path(process, "comm")) == "lx_lockd" for process in processes)

    def _locking(self, table: MountTable) -> list[Mount]:
        """The mounts whose locks go to their server."""
        return [mount for mount in table.nfs if not mount.options.local_locks]

    def _run_relay(self, is_wanted: bool) -> None:
        wiring.control(self.root, "guestinit-relay", "start" if is_wanted else "stop")

    def _lines(self) -> Sequence[Line]:
        # To write mountinfo, LX looks up every mountpoint: it can wait on a dead server, and
        # leaves out a stale mount. The native table does neither, but counts only if it is the
        # kernel's own, which lists itself.
        with contextlib.suppress(GuestinitError):
            lines = super()._lines()
            if any((line.mountpoint, line.fstype) == ("/etc/mnttab", "mntfs") for line in lines):
                return lines
        return mountinfo.parse(self._read("proc/self/mountinfo"))

    def _detach(self, mount: Mount, force: bool) -> None:
        # LX refuses every flag but this one.
        mounting.unmount(mount.mountpoint, libc.MNT_FORCE if force else 0, self.unmount_timeout)


def _is_up(mount: Mount) -> bool:
    with contextlib.suppress(OSError), rpc.connect(mount.address, mount.port, 1):
        return True
    return False
