"""A guest with a Linux kernel of its own: KVM, bhyve, or any other Linux host."""

import errno
import os
import select
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Optional

from guestinit.brands import wiring
from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.linux import (
    evidence,
    holders,
    libc,
    machine,
    mounting,
    nfsfs,
    redirect,
    sockets,
    subscriptions,
)
from guestinit.linux.repoint import resend
from guestinit.linux.repoint.repointer import Move, Repointer
from guestinit.linux.stalls import Stalls
from guestinit.model import (
    Check,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Offer,
    Volume,
    Witness,
)
from guestinit.nfs import locks
from guestinit.runtime import child
from guestinit.runtime.batches import Batches
from guestinit.runtime.store import Store

_REDIRECTED = "redirected from "
_CONFIRM_TIMEOUT = 4
# The server refuses squashed root, or the mountpoint is hidden: neither says that I/O fails.
_ANSWERS = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR)
_HOLDERS_TIMEOUT = 10


def _redirected_from(mount: Mount) -> str:
    """The address that the kernel believes in, or "" for a mount that moves by repointing."""
    return mount.group.partition(_REDIRECTED)[2]


def _await_io(moves: Sequence[Move]) -> None:
    paths = [min((m.mountpoint for m in move.mounts if m.mountpoint), key=len) for move in moves]

    def touch() -> None:
        for path in paths:
            try:
                os.statvfs(path)  # never comes from a cache
            except OSError as error:
                if error.errno not in _ANSWERS:
                    raise GuestinitError(f"I/O on {path} fails: {error.strerror}") from None

    child.call(touch, _CONFIRM_TIMEOUT, f"I/O on {paths[0]}")


class Kvm(Brand):
    name = "kvm"
    versions = (4, 3)
    address_backend = "netlink"

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        libc.use_one_heap()
        self._evidence = evidence.Evidence(root / "proc", self._tables)
        self._stalls = Stalls(root / "proc")
        self._redirects = redirect.Redirects()
        self._repoints = Batches(self._repoint)
        self._has_nft = redirect.is_installed()

    def machine(self) -> Machine:
        return machine.identify(self.root, self.config.run_dir)

    def metadata_transport(self) -> str:
        if machine.read(self.root / "sys/class/dmi/id/product_name").startswith("SmartDC"):
            return f"serial:{self.root / 'dev/ttyS1'}"
        return "none"

    def observe(self) -> MountTable:
        mounts, others, _ = tables = self._tables()
        self._evidence.note(tables)
        strategy = self.config.strategy
        repointed: dict[tuple[str, str], Mount] = {}
        if strategy in ("auto", "repoint") and self._repointer.is_supported():
            grouped = self._repointer.group([m for m in mounts if ":" not in m.address])
            repointed = {(mount.device, mount.mountpoint): mount for mount in grouped}
        rules = self._rules()
        can_redirect = strategy in ("auto", "redirect") and self._has_nft

        def place(mount: Mount) -> Mount:
            redirected = mount._replace(group=_REDIRECTED + mount.address)
            if rule := rules.get(mount.address):
                return redirected._replace(address=rule.target, torn=rule.unconfirmed)
            fallback = redirected if can_redirect else mount
            return repointed.get((mount.device, mount.mountpoint), fallback)

        return MountTable(tuple(map(place, mounts)), others)

    def stalled(self) -> set[str]:
        return self._stalls.look()

    def stall_interval(self) -> float:
        return self._stalls.interval

    def wakeups(self) -> Mapping[int, int]:
        wakeups = {self._mount_changes: select.POLLPRI}
        if self._redirects.subscription:
            wakeups[self._redirects.subscription.fileno()] = select.POLLIN
        return wakeups

    def subscribe_to_network(self) -> Optional[subscriptions.Subscription]:
        return subscriptions.network()

    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        mounting.mount(volume, address, offer)

    def unmount(self, mount: Mount, force: bool = False) -> None:
        mounting.unmount(mount.mountpoint, force)

    def holders(self, mount: Mount) -> Sequence[Holder]:
        return holders.find(self.root / "proc", mount.mountpoint, _HOLDERS_TIMEOUT)

    def seal(self, directory: str, sealed: bool) -> None:
        child.call(partial(libc.set_immutable, directory, sealed), 5, f"sealing {directory}")

    def evidence(self, mounts: Sequence[Mount]) -> Mapping[str, Identity]:
        return self._evidence.gather(mounts)

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        return evidence.describe(mount, name)

    def move(self, mounts: Sequence[Mount], address: str, planned: bool = False) -> None:
        move = Move(mounts, address, planned)
        if original := _redirected_from(mounts[0]):
            self._redirects.point(original, address, {mount.port for mount in mounts})
            _await_io([move])
            self._redirects.confirm(original)
        else:
            self._repoints.do(move)

    def reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        # Version 4's kernel client finds out for itself.
        if mount.version != 3 or not self.has_locks(mount):
            return False
        watched = locks.statd_name(self.root, mount.first_address)
        return locks.reclaim_if_restarted(watched, mount.address, root)

    def recover_replies(self, address: str) -> None:
        mounts = [mount for mount in self.observe().nfs if mount.address == address]
        # Version 4 answers a copy, with an order to wait that nothing can cut short.
        if mount := next((mount for mount in mounts if mount.version == 3), None):
            paths = {each.mountpoint for each in mounts}
            resend.recover(partial(self._stalls.counters, paths), partial(self.reconnect, mount))

    def has_locks(self, mount: Mount) -> bool:
        return mount.device in nfsfs.parse_locks(machine.read(self.root / "proc/locks"))

    def flush(self, mount: Mount, timeout: float) -> bool:
        path = mount.mountpoint
        child.call(partial(libc.sync_file_system, path), timeout, f"flushing {path}")
        return True

    def reconnect(self, mount: Mount) -> None:
        sockets.drop_nfs([(_redirected_from(mount) or mount.address, mount.port)])

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        self._repointer.save()
        mounts = self._tables().mounts
        if self._rules():
            self._redirects.keep_only({mount.address for mount in mounts})
        in_use = {(mount.address, mount.port) for mount in mounts}
        if in_use:
            sockets.drop_orphans(in_use)
        # A move that was killed, and whose record is lost, may have left a socket behind.
        sockets.drop_nfs({(mount.first_address, mount.port) for mount in mounts} - in_use)

    def lack(self) -> Optional[str]:
        missing = [check for check in mounting.checks(self.root) if not check.ok]
        return "; ".join(f"{check.detail}: {check.fix}" for check in missing) or None

    def checks(self) -> Sequence[Check]:
        version = tuple(int(n) for n in os.uname().release.split(".")[:2] if n.isdigit())
        ways = {
            "repoint": self._repointer.is_supported() or version >= (5, 14),
            "redirect": self._has_nft,
            "remount": self.config.strategy == "remount",
        }
        usable = [way for way, ok in ways.items() if ok and self.config.strategy in ("auto", way)]
        moves = Check("moves", True, f"by {' or '.join(usable)}")
        if not usable:
            fix = "install nftables and conntrack, or use Linux 5.14 or later"
            moves = Check("moves", False, "only by remounting an idle volume", fix)
        return [*mounting.checks(self.root), moves, *wiring.checks(self.root)]

    def _repoint(self, moves: Sequence[Move]) -> None:
        self._repointer.move(moves, self._tables().mounts)
        _await_io(moves)
        self._repointer.confirm(moves)

    def _tables(self) -> nfsfs.Tables:
        table = (self.root / "proc/self/mountinfo").read_bytes()
        return nfsfs.parse_tables(table, machine.read(self.root / "proc/fs/nfsfs/volumes"))

    def _rules(self) -> Mapping[str, redirect.Rule]:
        # Asking would load the module into a kernel that has never had a rule.
        in_use = (self.root / "sys/module/nft_nat").exists() or self._redirects.subscription
        return self._redirects.rules() if self._has_nft and in_use else {}

    @cached_property
    def _repointer(self) -> Repointer:
        return Repointer(self.root, Store(self.config.run_dir, self.machine().boot, durable=False))

    @cached_property
    def _mount_changes(self) -> int:
        return os.open(self.root / "proc/self/mountinfo", os.O_RDONLY)
