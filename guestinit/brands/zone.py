"""What LX and native zones share: the illumos NFS client, which cannot change its address."""

import contextlib
import ipaddress
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Optional

from guestinit.brands.base import Brand, LockRecovery, Relay
from guestinit.config import Config
from guestinit.errors import BusyError, GuestinitError, HungError
from guestinit.illumos import ipadm, mnttab, options
from guestinit.linux import mountinfo
from guestinit.linux.mountinfo import Line
from guestinit.model import (
    NFS_PORT,
    Check,
    Mount,
    MountTable,
    Move,
    Offer,
    Volume,
    Witness,
    is_beneath,
    nfs_source,
)
from guestinit.nfs import locks
from guestinit.relay import riders
from guestinit.relay.relays import Relays
from guestinit.runtime import child, folders


class Zone(Brand):
    native: ClassVar[str]  # where the host's programs appear, relative to the root
    mount_command: ClassVar[tuple[str, ...]]  # a native program, and its first arguments
    end_connections: Callable[[Path, str], None]  # to an address that the zone has just taken

    mount_timeout = 30.0
    unmount_timeout = 15.0
    lookup_timeout = 3.0

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        self._relays = relays = Relays(root, self._native("usr/sbin/ipadm"), self._run_relay)
        self.relay = Relay(lambda: relays.start(self._table().nfs), relays.bypassing, relays)
        self.locks = LockRecovery(self._reclaim_locks)

    @abstractmethod
    def _run_relay(self, is_wanted: bool) -> None:
        """Has init start or stop the relay's service, for this boot."""

    @abstractmethod
    def _detach(self, mount: Mount, force: bool) -> None:
        """Asks the kernel to unmount, and raises what it answers."""

    def metadata_transport(self) -> str:
        # The socket may appear late in the boot, so its directory is what shows that one is due.
        socket = self._native(".zonecontrol/metadata.sock")
        return f"unix:{socket}" if socket.parent.is_dir() else "none"

    def observe(self) -> MountTable:
        """Without our own mounts of a moment, which would seem to stand in a relay's way."""
        table = self._table()
        lasting = [m for m in table.nfs if not is_beneath(m.mountpoint, str(self.staging))]
        return table._replace(nfs=self._relays.place(lasting))

    def move(self, moves: Sequence[Move]) -> None:
        for move in moves:
            if move.last_look:
                move.last_look()
            mounts, first = self._table().nfs, move.mounts[0]
            if move.address not in (first.address, first.first_address):
                riders.require_proven(move, mounts, self.describe)
            self._relays.move(move, mounts, partial(self.end_connections, self.root))

    def _reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        """A zone cannot see which locks it holds, so its statd is told in any case."""
        if not mount.is_relayed or mount.version != 3 or mount.options.local_locks:
            return False
        self._relays.refresh(mount, self._table().nfs)
        if is_restarted := locks.is_in_grace(locks.lock_manager(mount.address), root):
            locks.reclaim(self.root, mount.first_address)
        return is_restarted

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        self._relays.tidy(self._table().nfs)

    def uninstall(self) -> None:
        self._relays.tidy(self._table().nfs)

    def leftovers(self) -> Sequence[str]:
        return self._relays.leftovers()

    def requirements(self) -> Sequence[Check]:
        return [self._present("mount program", self.mount_command[0])]

    def require_mountable(self, path: str) -> None:
        """illumos mounts only by path, and follows whatever symlink is there by then."""
        if folder := self._open_to_users(path):
            raise GuestinitError(
                f"a user other than root can change {folder}, and so could divert a mount on "
                f"{path} with a symlink; give that folder to root alone, or use another mountpoint"
            )

    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        if "," in volume.export:
            raise GuestinitError(f"illumos reads the comma in {volume.export} as a list of servers")
        path, source = volume.mountpoint, (_canonical(address), volume.export)
        self.require_mountable(path)
        program, *flags = self.mount_command
        argv = [str(self._native(program)), *flags, "-o", options.translate(volume, address, offer)]
        argv += [nfs_source(address, volume.export), path]

        def is_mounted() -> bool:
            there = ((m.mountpoint, m.address, m.export) for m in self._table().nfs)
            return (path, *source) in there

        try:
            result = child.run(argv, self.mount_timeout, f"mounting {path}")
        except HungError:
            if is_mounted():
                return
            raise
        if is_mounted():
            return
        cause = complaint(result)
        if offer.mountd_port:
            cause += "; a zone finds mountd through rpcbind, which this server does not run"
        raise GuestinitError(f"cannot mount {path} from {address}: {cause}")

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

    def _open_to_users(self, path: str) -> Optional[str]:
        task = f"looking at the way to {path}"
        try:
            return child.call(task, self.lookup_timeout, folders.open_to_users, path)
        except OSError as error:
            raise GuestinitError(f"cannot use {path} as a mountpoint: {error.strerror}") from error

    def _lines(self) -> Sequence[Line]:
        return mnttab.parse(self._read("etc/mnttab"))

    def _table(self) -> MountTable:
        """At the addresses that the kernel believes in."""
        return mountinfo.table(self._lines(), self._complete)

    def _present(self, name: str, native: str) -> Check:
        fix = f'if this is not a Triton {self.name} zone, set brand = "auto"'
        found = os.path.exists(path := self._native(native))
        return Check(name, found, str(path) if found else f"{path} is missing", fix)

    def _complete(self, line: Line, mount: Mount) -> Mount:
        listed = line.options.get("port", "")
        port = int(listed) if listed.isdecimal() and len(listed) <= 5 else 0
        address, version = _canonical(mount.address), self._version(line)
        is_local = not {"llock", "nolock"}.isdisjoint(line.options)
        mount = mount._replace(options=mount.options._replace(local_locks=is_local))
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
            if name := ipadm.run(str(self._native("usr/bin/zonename"))):
                return name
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
