"""What LX and native zones share: the illumos NFS client, which moves only by remounting."""

import contextlib
import ipaddress
import os
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Optional

from guestinit.brands.base import Brand
from guestinit.errors import BusyError, GuestinitError, HungError
from guestinit.illumos import options
from guestinit.linux import mountinfo
from guestinit.linux.mountinfo import Line
from guestinit.model import NFS_PORT, Check, Mount, MountTable, Offer, Volume, Witness, nfs_source
from guestinit.runtime import child


class Zone(Brand):
    native: ClassVar[str]  # where the host's programs appear, relative to the root
    mount_command: ClassVar[tuple[str, ...]]  # a native program, and its first arguments

    mount_timeout = 30.0
    unmount_timeout = 15.0
    lookup_timeout = 3.0

    @abstractmethod
    def _lines(self) -> Sequence[Line]:
        """The mount table, oldest first."""

    @abstractmethod
    def _detach(self, mount: Mount, force: bool) -> None:
        """Asks the kernel to unmount, and raises what it answers."""

    def metadata_transport(self) -> str:
        # The socket may appear late in the boot, so its directory is what shows that one is due.
        socket = self._native(".zonecontrol/metadata.sock")
        return f"unix:{socket}" if socket.parent.is_dir() else "none"

    def observe(self) -> MountTable:
        return mountinfo.table(self._lines(), self._complete)

    def requirements(self) -> Sequence[Check]:
        return [self._present("mount program", self.mount_command[0])]

    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        if "," in volume.export:
            raise GuestinitError(f"illumos reads the comma in {volume.export} as a list of servers")
        program, *flags = self.mount_command
        argv = [str(self._native(program)), *flags, "-o", options.translate(volume, offer)]
        argv += [nfs_source(address, volume.export), volume.mountpoint]
        wanted = (volume.mountpoint, _canonical(address), volume.export)

        def mounted() -> bool:
            return wanted in ((m.mountpoint, m.address, m.export) for m in self.observe().nfs)

        try:
            result = child.run(argv, self.mount_timeout, f"mounting {volume.mountpoint}")
        except HungError:
            if mounted():
                return
            raise
        if not mounted():
            cause = complaint(result)
            if offer.mountd_port:
                cause += "; a zone finds mountd through rpcbind, which this server does not run"
            raise GuestinitError(f"cannot mount {volume.mountpoint} from {address}: {cause}")

    def unmount(self, mount: Mount, force: bool = False) -> None:
        if not self._is_mounted(mount):
            return
        # illumos flushes before it looks for users, so with a dead server a busy mount would hang
        # rather than refuse.
        if not force and self.holders(mount):
            raise BusyError(f"{mount.mountpoint} is in use")
        try:
            self._detach(mount, force)
        except GuestinitError:
            if self._is_mounted(mount):
                raise
        if self._is_mounted(mount):
            raise GuestinitError(f"{mount.mountpoint} is still mounted after unmounting it")

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        with contextlib.suppress(OSError):
            found = os.lstat(os.path.join(mount.mountpoint, name))
            path, owner = os.path.join(mount.export, name), (found.st_uid, found.st_gid)
            times = found.st_ctime_ns, found.st_atime_ns
            return Witness(b"", found.st_ino, False, path, owner, *times)
        return None

    def checks(self) -> Sequence[Check]:
        return [*self.requirements(), self._present("zone control directory", ".zonecontrol")]

    def _present(self, name: str, native: str) -> Check:
        fix = f'if this is not a Triton {self.name} zone, set brand = "auto"'
        found = os.path.exists(path := self._native(native))
        return Check(name, found, str(path) if found else f"{path} is missing", fix)

    def _complete(self, line: Line, mount: Mount) -> Mount:
        listed = line.options.get("port", "")
        port = int(listed) if listed.isdecimal() and len(listed) <= 5 else 0
        address, version = _canonical(mount.address), self._version(line)
        return mount._replace(address=address, version=version, port=port or NFS_PORT)

    def _version(self, line: Line) -> int:
        """The table shows only the options that were given, and every Triton server speaks 3."""
        return 4 if line.options.get("vers", "").startswith("4") else 3

    def _native(self, path: str) -> Path:
        return self.root / self.native / path

    def _read(self, path: str) -> str:
        try:
            return os.fsdecode((self.root / path).read_bytes())
        except OSError as error:
            raise GuestinitError(f"cannot read {self.root / path}: {error.strerror}") from error

    def _zone_name(self) -> str:
        """The instance's UUID, which any user may ask for."""
        with contextlib.suppress(GuestinitError):
            result = child.run([str(self._native("usr/bin/zonename"))], self.lookup_timeout)
            if result.status == 0 and result.output:
                return result.output
        return os.uname().nodename

    def _is_mounted(self, mount: Mount) -> bool:
        place = (mount.mountpoint, mount.device)
        return any((line.mountpoint, line.device) == place for line in self._lines())


def complaint(result: child.Result) -> str:
    return " ".join(result.output.split()) or f"no message, and exit status {result.status}"


def _canonical(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.lower().rstrip(".")
