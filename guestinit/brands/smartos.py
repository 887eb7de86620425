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
from guestinit.errors import BusyError, GuestinitError, HungError
from guestinit.illumos import ipadm, mnttab, run_folder, vfstab
from guestinit.linux.mountinfo import Line
from guestinit.model import Check, Holder, Machine, Mount, MountTable, Volume
from guestinit.runtime import child, jobs
from guestinit.runtime.store import write_atomically
from guestinit.runtime.terminal import printable

log = logging.getLogger(__name__)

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

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        run_folder.migrate(root, config.run_dir)
        # Only this shows which version a mount negotiated. It is asked once for each table.
        self._nfsstat = lru_cache(1)(lambda _: self._ask("usr/bin/nfsstat", "-m"))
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
        try:
            with self._turn(mount):
                asker, users = self._fuser(mount.mountpoint)
        except GuestinitError:
            return []
        # "/data:     812o     907cm [nfssrv]": each process id, then letters for its kind of use.
        listed = users.partition(f"{mount.mountpoint}: ")[2].split("\n")[0]
        pids = sorted(map(int, {*re.findall(r"(?<!\S)([0-9]+)[a-z]*(?!\S)", listed)} - {asker}))
        names = self._commands(pids) if pids else {}
        return [Holder(pid, names.get(pid, "unknown")) for pid in pids]

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        super().tidy(volumes, table)
        ours = {volume.mountpoint for volume in volumes}
        real = ours | {mount.mountpoint for mount in table.nfs}

        def disable(text: str) -> str:
            # A volume's mountpoint has had its symlinks followed, and the platform's has not.
            unknown = vfstab.platform_mountpoints(text) - real
            return vfstab.disable(text, ours | {p for p in unknown if self._leads_to(p) in ours})

        if volumes and self._edit_vfstab(disable):
            log.info(
                "vfstab: turned off the platform's lines for the volumes that guestinit mounts"
            )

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

    def _lines(self) -> Sequence[Line]:
        return mnttab.parse(self._read("etc/mnttab"))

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
        try:
            asker, _, users = child.run(argv, self.lookup_timeout).output.partition("\n")
        except HungError:
            return "", self._ask("usr/sbin/fuser", "-c", path)
        return asker, users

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

    def _leads_to(self, path: str) -> str:
        try:
            return str(child.call(f"following {path}", self.lookup_timeout, os.path.realpath, path))
        except GuestinitError:
            return path

    def _commands(self, pids: Sequence[int]) -> dict[int, str]:
        try:
            rows = self._ask(
                "usr/bin/ps", "-o", "pid=", "-o", "comm=", "-p", ",".join(map(str, pids))
            )
        except GuestinitError:
            return {}
        return {
            int(pid): printable(os.path.basename(command))
            for pid, command in re.findall(r"(?m)^ *([0-9]+) +(.*\S)", rows)
        }

    def _service(self, name: str, fmri: str) -> Check:
        try:
            state = self._ask("usr/bin/svcs", "-H", "-o", "state", fmri)
        except GuestinitError as error:
            return Check(name, False, str(error), "run this in a SmartOS zone")
        if state == "online":
            return Check(name, True, f"{fmri} is online")
        if state == "disabled":
            return Check(name, False, f"{fmri} is disabled", f"svcadm enable -r {fmri}")
        if "match" in state:
            return Check(name, False, f"{fmri} is not installed", "run brands/smartos/install.sh")
        return Check(name, False, f"{fmri} is {state}", f"svcs -xv {fmri}")

    def _ask(self, program: str, *arguments: str) -> str:
        return child.run([str(self._native(program)), *arguments], self.lookup_timeout).output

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
