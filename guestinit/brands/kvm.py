"""A guest with a Linux kernel of its own: KVM, bhyve, or any other Linux host."""

import errno
import os
import select
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Optional

from guestinit.brands import wiring
from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.linux import (
    evidence,
    fence,
    hold,
    holders,
    libc,
    machine,
    mounting,
    nfsfs,
    redirect,
    sockets,
    subscriptions,
)
from guestinit.linux.repoint import resend, sunrpc
from guestinit.linux.repoint.repointer import Repointer
from guestinit.linux.stalls import Stalls
from guestinit.model import (
    Check,
    Fence,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Move,
    Offer,
    Volume,
    Witness,
)
from guestinit.nfs import locks
from guestinit.runtime import child, jobs
from guestinit.runtime.store import Store, read_text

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
    child.call(f"I/O on {paths[0]}", _CONFIRM_TIMEOUT, _touch, paths)


def _touch(paths: Sequence[str]) -> None:
    for path in paths:
        try:
            os.statvfs(path)  # never comes from a cache
        except OSError as error:
            if error.errno not in _ANSWERS:
                raise GuestinitError(f"I/O on {path} fails: {error.strerror}") from None


class Kvm(Brand):
    name = "kvm"
    versions = (4, 3)
    address_backend = "netlink"

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        libc.use_one_heap()
        self._evidence = evidence.Evidence(root / "proc")
        self.stalls: Stalls = Stalls(root / "proc")
        self._redirects = redirect.Redirects()
        self._repointer = Repointer(root, Store(config.run_dir, self.machine().boot))
        self._mount_changes: Optional[int] = None
        self._fences = fence.Fences()
        self._has_nft = bool(shutil.which("nft", path=child.search_path()))
        self._can_redirect = redirect.is_installed()

    def machine(self) -> Machine:
        return machine.identify(self.root, self.config.run_dir)

    def metadata_transport(self) -> str:
        if read_text(self.root / "sys/class/dmi/id/product_name").startswith("SmartDC"):
            return f"serial:{self.root / 'dev/ttyS1'}"
        return "none"

    def observe(self) -> MountTable:
        self._fences.notice_changes()
        mounts, others, _ = self._tables()
        strategy = self.config.strategy
        repointed: dict[tuple[str, str], Mount] = {}
        if strategy in ("auto", "repoint") and self._repointer.is_supported():
            grouped = self._repointer.group([m for m in mounts if ":" not in m.address])
            repointed = {(mount.device, mount.mountpoint): mount for mount in grouped}
        rules = self._rules()
        can_redirect = strategy in ("auto", "redirect") and self._can_redirect

        def place(mount: Mount) -> Mount:
            redirected = mount._replace(group=_REDIRECTED + mount.address)
            if rule := rules.get(mount.address):
                return redirected._replace(address=rule.target, torn=rule.unconfirmed)
            fallback = redirected if can_redirect else mount
            return repointed.get((mount.device, mount.mountpoint), fallback)

        return MountTable(tuple(map(place, mounts)), others)

    def wakeups(self) -> Mapping[int, int]:
        if self._mount_changes is None:
            self._mount_changes = os.open(self.root / "proc/self/mountinfo", os.O_RDONLY)
        wakeups = {self._mount_changes: select.POLLPRI}
        if self._redirects.subscription:
            wakeups[self._redirects.subscription.fileno()] = select.POLLIN
        if firewall := self._fences.wakeup():
            wakeups[firewall] = select.POLLIN
        return wakeups

    def subscribe_to_network(self) -> Optional[subscriptions.Subscription]:
        return subscriptions.network()

    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        mounting.mount(volume, address, offer, self.staging)

    def unmount(self, mount: Mount, force: bool = False) -> None:
        if force:
            return mounting.force_off(mount.mountpoint)
        return mounting.unmount(mount.mountpoint, libc.UMOUNT_NOFOLLOW)

    def holders(self, mount: Mount) -> Sequence[Holder]:
        return holders.find(self.root / "proc", mount.mountpoint, _HOLDERS_TIMEOUT)

    def seal(self, directory: str, sealed: bool) -> None:
        child.call(f"sealing {directory}", 5, libc.set_immutable, directory, sealed)

    def evidence(self, mounts: Sequence[Mount]) -> Mapping[str, Identity]:
        return self._evidence.gather(mounts, self._tables())

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        return evidence.describe(mount, name)

    def move(self, moves: Sequence[Move]) -> None:
        redirected = {old: m for m in moves if (old := _redirected_from(m.mounts[0]))}
        repointed = [move for move in moves if not _redirected_from(move.mounts[0])]
        working = [mount for move in moves if move.planned for mount in move.mounts]
        holding = hold.held(working, partial(self._traffic, working))
        with holding if working and self._has_nft else nullcontext(False) as is_held:
            if repointed:
                self._repointer.move(repointed, self._tables().mounts, await_lull=not is_held)
            for original, move in redirected.items():
                self._redirects.point(original, move.address, {m.port for m in move.mounts})
        _await_io(moves)
        self._repointer.confirm(repointed)
        for original in redirected:
            self._redirects.confirm(original)
        for move in (move for move in moves if move.planned):
            jobs.submit(partial(self._recover_replies, move.address))

    def reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        # Version 4's kernel client finds out for itself.
        if mount.version != 3 or not self.has_locks(mount):
            return False
        watched = locks.statd_name(self.root, mount.first_address)
        return locks.reclaim_if_restarted(watched, mount.address, root)

    def _traffic(self, mounts: Sequence[Mount]) -> hold.Traffic:
        # Mounts of one client show the same transports, which must count once.
        clients = {(m.first_address, m.version): m.mountpoint for m in mounts if m.mountpoint}
        counters = self.stalls.counters(set(clients.values()))
        believed = {_redirected_from(mount) or mount.address for mount in mounts}
        pending = sunrpc.pending(self.root / sunrpc.SWITCHES, believed)
        return hold.Traffic(sum(c[0] for c in counters), sum(c[1] for c in counters), pending)

    def _recover_replies(self, address: str) -> None:
        mounts = [mount for mount in self.observe().nfs if mount.address == address]
        # Version 4 answers a copy, with an order to wait that nothing can cut short.
        if mount := next((mount for mount in mounts if mount.version == 3), None):
            paths = {each.mountpoint for each in mounts}
            resend.recover(partial(self.stalls.counters, paths), partial(self.reconnect, mount))

    def has_locks(self, mount: Mount) -> bool:
        return mount.device in nfsfs.parse_locks(read_text(self.root / "proc/locks"))

    def flush(self, mount: Mount, timeout: float) -> bool:
        child.call(f"flushing {mount.mountpoint}", timeout, libc.sync_file_system, mount.mountpoint)
        return True

    def can_fence(self) -> bool:
        return self.config.fence and self._has_nft

    def fence(self, fences: Collection[Fence], proven: Collection[str]) -> None:
        self._fences.keep(fences, proven)

    def uninstall(self) -> None:
        if self._has_nft and (self.root / "sys/module/nf_tables").exists():
            fence.remove()

    def reconnect(self, mount: Mount) -> None:
        sockets.drop_nfs([(_redirected_from(mount) or mount.address, mount.port)])

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        self._repointer.save()
        mounts = self._tables().mounts
        mounting.clear(self.staging, mounts)
        if self._rules():
            self._redirects.keep_only({mount.address for mount in mounts})
        in_use = {(mount.address, mount.port) for mount in mounts}
        if in_use:
            sockets.drop_orphans(in_use)
        # A move that was killed, and whose record is lost, may have left a socket behind.
        sockets.drop_nfs({(mount.first_address, mount.port) for mount in mounts} - in_use)

    def requirements(self) -> Sequence[Check]:
        return mounting.checks(self.root)

    def checks(self) -> Sequence[Check]:
        ways = {
            "repoint": self._repointer.is_supported() or machine.kernel_version() >= (5, 14),
            "redirect": self._can_redirect,
            "remount": self.config.strategy == "remount",
        }
        usable = [way for way, ok in ways.items() if ok and self.config.strategy in ("auto", way)]
        moves = Check("moves", True, f"by {' or '.join(usable)}")
        if not usable:
            fix = "install nftables and conntrack, or use Linux 5.14 or later"
            moves = Check("moves", False, "only by remounting an idle volume", fix)
        fences = Check("fence", True, "the kernel is kept from addresses that are in doubt")
        if not self.can_fence():
            risk = "none: a server that takes over a volume's address can make its writers fail"
            fix = "set `fence = true`" if self._has_nft else "install nftables"
            fences = Check("fence", True, risk, fix, warning=True)
        return [*self.requirements(), moves, fences, *wiring.checks(self.root)]

    def _tables(self) -> nfsfs.Tables:
        table = (self.root / "proc/self/mountinfo").read_bytes()
        return nfsfs.parse_tables(table, read_text(self.root / "proc/fs/nfsfs/volumes"))

    def _rules(self) -> Mapping[str, redirect.Rule]:
        # Asking would load the module into a kernel that has never had a rule.
        in_use = (self.root / "sys/module/nft_nat").exists() or self._redirects.subscription
        return self._redirects.rules() if self._can_redirect and in_use else {}
