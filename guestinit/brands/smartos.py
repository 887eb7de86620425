"""A native SmartOS zone."""

import logging
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Callable

from guestinit.brands.zone import Zone, complaint
from guestinit.config import Config
from guestinit.errors import BusyError, GuestinitError
from guestinit.illumos import connections, ipadm, vfstab
from guestinit.linux.mountinfo import Line
from guestinit.model import Check, Holder, Machine, Mount, MountTable, Volume
from guestinit.runtime import child, jobs
from guestinit.runtime.store import write_atomically
from guestinit.runtime.terminal import printable

log = logging.getLogger(__name__)

_PS = ("usr/bin/ps", "-o", "pid=", "-o", "comm=", "-p")
_SERVICES = {
    "boot service": "svc:/site/guestinit-boot:default",
    "daemon service": "svc:/site/guestinit:default",
    "lock manager": "svc:/network/nfs/nlockmgr:default",
}


class SmartOS(Zone):
    name = "smartos"
    address_backend = "ipadm"
    versions = (4, 3)  # the platform names none, and so gets the highest
    native = ""
    mount_command = ("usr/sbin/mount", "-F", "nfs")
    end_connections = staticmethod(connections.abort)

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        # Only this shows which version a mount negotiated. It is asked once for each table.
        nfsstat = [str(self._native("usr/bin/nfsstat")), "-m"]
        self._nfsstat = lru_cache(1)(lambda _: child.run(nfsstat, self.lookup_timeout).output)
        # Asking for a mount's users holds it, so that must not overlap with an unmount.
        self._turns: dict[str, threading.RLock] = {}

    def machine(self) -> Machine:
        # illumos has no boot id, but each boot of a zone mounts /proc afresh.
        proc = next((line for line in self._lines() if line.mountpoint == "/proc"), None)
        if proc is None:
            raise GuestinitError(f"{self.root / 'etc/mnttab'} does not list /proc")
        uptime = max(time.time() - proc.time, 0)
        started = max(round(time.monotonic() - uptime), 0)
        return Machine(self._zone_name(), f"{proc.time}-{proc.device}", started)

    def unmount(self, mount: Mount, force: bool = False) -> None:
        with self._turn(mount):
            super().unmount(mount, force)

    def holders(self, mount: Mount) -> Sequence[Holder]:
        with self._turn(mount):
            asker, users = self._fuser(mount.mountpoint)
        # "/data:     812o     907cm [nfssrv]": each process id, then letters for its kind of use.
        listed = users.partition(f"{mount.mountpoint}: ")[2].split("\n")[0]
        pids = sorted({*re.findall(r"(?<!\S)([0-9]+)[a-z]*(?!\S)", listed)} - {asker}, key=int)
        rows = self._ask(*_PS, ",".join(pids)) if pids else ""
        names = dict(re.findall(r"(?m)^ *([0-9]+) +(?:.*/)?(.*\S)", rows))
        return [Holder(int(pid), printable(names.get(pid, "unknown"))) for pid in pids]

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        super().tidy(volumes, table)
        ours = {volume.mountpoint for volume in volumes}
        real = ours | {mount.mountpoint for mount in table.nfs}

        def take_over(text: str) -> str:
            """But for those that we would refuse to mount, which the platform has to."""
            listed = vfstab.platform_mountpoints(text) | vfstab.disabled_mountpoints(text)
            # A volume's mountpoint has had its symlinks followed, and the platform's has not.
            places = {path: path if path in real else self._leads_to(path) for path in listed}
            places = {path: place for path, place in places.items() if place in ours}
            refused = {path for path, place in places.items() if self._is_refused(place)}
            return vfstab.disable(vfstab.restore(text, refused), places.keys() - refused)

        if volumes and self._edit_vfstab(take_over):
            log.info("vfstab: the platform's lines are off for the volumes that guestinit mounts")

    def displaced(self) -> Collection[str]:
        with suppress(GuestinitError):
            return vfstab.disabled_mountpoints(self._read("etc/vfstab"))
        return ()

    def uninstall(self) -> None:
        super().uninstall()
        if self._edit_vfstab(vfstab.restore):
            log.info("vfstab: turned the platform's lines back on")

    def checks(self) -> Sequence[Check]:
        return [*super().checks(), *(self._service(*item) for item in _SERVICES.items())]

    def _run_relay(self, is_wanted: bool) -> None:
        verb = ("enable", "-t") if is_wanted else ("disable", "-st")
        ipadm.run(str(self._native("usr/sbin/svcadm")), *verb, "svc:/site/guestinit-relay:default")

    def _version(self, line: Line) -> int:
        if "vers" in line.options:
            return super()._version(line)
        heading = re.escape(f"{line.mountpoint} from {line.source}")
        with suppress(GuestinitError):
            listing = self._nfsstat(tuple((each.device, each.time) for each in self._lines()))
            return 4 if re.search(rf"(?m)^{heading}\n Flags:\s+vers=4", listing) else 3
        return 3

    def _turn(self, mount: Mount) -> AbstractContextManager[object]:
        return self._turns.setdefault(mount.mountpoint, threading.RLock())

    def _fuser(self, path: str) -> tuple[str, str]:
        """The asking process's id, and the answer.

        The kernel names nobody unless the mount's root is held, as it may not be once a failed
        unmount has purged the name cache. Getting hold of it can wait for a dead server.
        """
        script = 'echo $$; cd "$1" 2>/dev/null; exec "$0" -c "$1"'
        argv = ["/bin/sh", "-c", script, str(self._native("usr/sbin/fuser")), path]
        with suppress(GuestinitError):
            asker, _, users = child.run(argv, self.lookup_timeout).output.partition("\n")
            return asker, users
        return "", self._ask("usr/sbin/fuser", "-c", path)

    def _detach(self, mount: Mount, force: bool) -> None:
        argv = [str(self._native("usr/sbin/umount")), *(["-f"] if force else []), mount.mountpoint]
        task = f"{'forcibly ' if force else ''}unmounting {mount.mountpoint}"
        # Once the mount is gone, umount still tries to tell the server, which may be dead. The
        # thread waits that out, and we do not.
        outcome = jobs.submit(lambda: child.run(argv, self.unmount_timeout, task))
        while not futures.wait([outcome], 0.05).done:
            if not self._is_mounted(mount):
                return
        result = outcome.result()
        if result.output.endswith(" busy"):
            raise BusyError(f"{mount.mountpoint} is in use")
        if result.status != 0:
            raise GuestinitError(f"cannot unmount {mount.mountpoint}: {complaint(result)}")

    def _is_refused(self, path: str) -> bool:
        with suppress(GuestinitError):  # the way leads through a volume that is away
            return self._open_to_users(path) is not None
        return False

    def _leads_to(self, path: str) -> str:
        with suppress(GuestinitError):
            return str(child.call(f"following {path}", self.lookup_timeout, os.path.realpath, path))
        return path

    def _service(self, name: str, fmri: str) -> Check:
        state = self._ask("usr/bin/svcs", "-H", "-o", "state", fmri)
        if not state:
            return Check(name, False, "svcs gives no answer", "run this in a SmartOS zone")
        if state == "online":
            return Check(name, True, f"{fmri} is online")
        if state == "disabled":
            return Check(name, False, f"{fmri} is disabled", f"svcadm enable -r {fmri}")
        if "match" in state:
            return Check(name, False, f"{fmri} is not installed", "run brands/smartos/install.sh")
        return Check(name, False, f"{fmri} is {state}", f"svcs -xv {fmri}")

    def _ask(self, program: str, *arguments: str) -> str:
        """What a native program prints, which is nothing if it is missing or hangs."""
        with suppress(GuestinitError):
            return child.run([str(self._native(program)), *arguments], self.lookup_timeout).output
        return ""

    def _edit_vfstab(self, edit: Callable[[str], str]) -> bool:
        path = (self.root / "etc/vfstab").resolve()
        try:
            before = os.fsdecode(path.read_bytes())
            after = edit(before)
            if after != before:
                status = path.stat()
                write_atomically(path, os.fsencode(after), stat.S_IMODE(status.st_mode))
                os.chown(path, status.st_uid, status.st_gid)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise GuestinitError(f"cannot update {path}: {error.strerror}") from error
        return after != before
