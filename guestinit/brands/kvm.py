"""A guest with a Linux kernel of its own: KVM, bhyve, or any other Linux host."""

import os
import select
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Optional

from guestinit.brands import wiring
from guestinit.brands.base import Brand, Firewall, Insight, LockRecovery
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.linux import (
    abilities,
    changes,
    detached,
    docker,
    evidence,
    gate,
    healing,
    holders,
    inodes,
    libc,
    machine,
    mounting,
    mountstats,
    mover,
    namespaces,
    nfsfs,
    nfsmount,
    subscriptions,
    trunks,
)
from guestinit.linux.stalls import Stalls
from guestinit.model import (
    Check,
    Forward,
    Holder,
    Identity,
    Machine,
    Mount,
    MountTable,
    Move,
    Offer,
    Renewal,
    Tally,
    Volume,
    Witness,
    Writes,
)
from guestinit.nfs import ports
from guestinit.runtime import child
from guestinit.runtime.store import Store, read_text

_HOLDERS_TIMEOUT = 10


class _Insight(Insight):
    takes_delegations = True

    def __init__(self, root: Path, tables: Callable[[], nfsfs.Tables]) -> None:
        self._root, self._tables = root, tables
        self.stalls: Stalls = Stalls(root / "proc")
        self.gathered = evidence.Evidence(root / "proc")
        self._changes = changes.Changes(root)

    def tally(self, mount: Mount) -> Optional[Tally]:
        is_counted = not (mount.namespace or mount.is_detached)
        return self.stalls.tally(mount.mountpoint) if is_counted else None

    def evidence(
        self, mounts: Sequence[Mount], silent_since: Optional[float] = None
    ) -> Mapping[Mount, Identity]:
        return self.gathered.gather(mounts, self._tables(), silent_since)

    def writes(self, mounts: Sequence[Mount]) -> Mapping[Mount, Writes]:
        sections = dict(mountstats.sections(self._root / "proc"))
        unstable = changes.unstable(read_text(self._root / "proc/vmstat"))
        is_calm = self._changes.is_calm(mounts)

        def count(section: bytes) -> Writes:
            is_done = is_calm and bool(section) and mountstats.commits_each_batch(section)
            return mountstats.writes(section)._replace(unstable=unstable, is_calm=is_done)

        return {mount: count(sections.get(mount.mountpoint, b"")) for mount in mounts}

    def unchanged(self) -> Collection[str]:
        return inodes.unchanged(self._root / "proc")

    def has_forgotten(self) -> bool:
        return inodes.has_forgotten(self._root / "proc")

    def recall(
        self, mount: Mount, files: Collection[Witness], folders: Collection[Witness]
    ) -> Optional[Mapping[Witness, Witness]]:
        return inodes.recall(mount, files, folders)

    def client_name(self, mount: Mount) -> bytes:
        return nfsfs.client_name(self._root, mount)

    def has_unanswered_change(self, mounts: Sequence[Mount]) -> bool:
        return self._changes.is_any_unanswered(mounts)


class Kvm(Brand):
    name = "kvm"
    versions = (4, 3)
    address_backend = "netlink"

    def __init__(self, config: Config, root: Path = Path("/")) -> None:
        super().__init__(config, root)
        ports.learn(root)
        self.insight: _Insight = _Insight(root, self._tables)
        self.locks = LockRecovery(self._reclaim_locks, self._free_locks)
        self.can_heal = libc.can_attach()
        self._namespaces = namespaces.Namespaces(root)
        self._docker = docker.Records()
        store = Store(config.run_dir, self.machine().boot)
        self._detached = detached.Detached(store)
        self._mover = mover.Mover(root, store, self.insight.stalls, self._tables)
        self._nfsmount: nfsmount.Sections = {}
        self._mount_changes: Optional[int] = None
        self._firewall = self._mover.firewall
        self.gate: gate.Gate = gate.Gate(root, lambda: self.observe().nfs, self._firewall.forwards)
        self.forwarding = self._forward if self._firewall.is_installed else None

    @property
    def firewall(self) -> Optional[Firewall]:
        return self._firewall if self.config.fence and self._firewall.is_installed else None

    def machine(self) -> Machine:
        return machine.identify(self.root, self.config.run_dir)

    def metadata_transport(self) -> str:
        if read_text(self.root / "sys/class/dmi/id/product_name").startswith("SmartDC"):
            return f"serial:{self.root / 'dev/ttyS1'}"
        return "none"

    def observe(self) -> MountTable:
        mounts, others, *_ = self._tables()
        return MountTable(self._mover.place(mounts, self.config.strategy), others)

    def survey(self) -> MountTable:
        self._nfsmount = nfsmount.read(self.root)
        ports.learn(self.root)
        self._detached.note(self._tables())
        table = self._mover.locking.survey(self.observe)
        self.insight.gathered.keep_only(table.nfs)
        table = table._replace(trunks=trunks.find(self.root, table.nfs))
        vacancies, names = self.gate.vacancies(table.nfs), self._docker.names(table.nfs)
        return table._replace(vacancies=vacancies, forwards=self._firewall.forwards(), names=names)

    def wakeups(self) -> Mapping[int, int]:
        if self._mount_changes is None:
            self._mount_changes = os.open(self.root / "proc/self/mountinfo", os.O_RDONLY)
        wakeups = {self._mount_changes: select.POLLPRI}
        if firewall := self._firewall.wakeup():
            wakeups[firewall] = select.POLLIN
        return wakeups

    def subscribe_to_network(self) -> Optional[subscriptions.Subscription]:
        return subscriptions.network()

    def defaults(self, volume: Volume) -> tuple[str, ...]:
        return nfsmount.defaults(self._nfsmount, volume) if self._nfsmount else ()

    def mount(self, volume: Volume, address: str, offer: Offer) -> None:
        self._expect_a_mount()
        mounting.mount(volume, address, offer, self.staging)

    def heal(self, renewal: Renewal) -> None:
        self._expect_a_mount()
        healing.heal(self.root / "proc", self.staging, renewal)
        self._detached.forget(renewal.mount)

    def _expect_a_mount(self) -> None:
        self._mover.forget_transports()
        with suppress(GuestinitError):  # a saved firewall may have brought back an old redirect
            self._mover.keep_redirects()

    def unmount(self, mount: Mount, force: bool = False) -> None:
        with suppress(GuestinitError):  # afterwards nothing would show that they are stranded
            self._free_locks(mount)
        self._detached.forget(mount)
        if force:
            mounting.force_off(mount.mountpoint)
            self._detached.forget(mount)  # a survey may have come meanwhile
        else:
            mounting.unmount(mount.mountpoint, libc.UMOUNT_NOFOLLOW)
        with suppress(GuestinitError, OSError):  # `survey` and `tidy` try again
            # The next mount may take its place before any survey has seen it go.
            self.insight.gathered.keep_only(self._tables().mounts)
            self._mover.locking.forget_unmounted(self.observe)
            self._free_addresses()

    def holders(self, mount: Mount) -> Sequence[Holder]:
        return holders.find(self.root / "proc", mount.mountpoint, _HOLDERS_TIMEOUT)

    def seal(self, directory: str, sealed: bool) -> None:
        child.call(f"sealing {directory}", 5, libc.set_immutable, directory, sealed)

    def describe(self, mount: Mount, name: str) -> Optional[Witness]:
        return evidence.describe(mount, name)

    def move(self, moves: Sequence[Move]) -> None:
        with self.gate.closed_for(moves):
            self._mover.move(moves, self.observe().nfs if any(m.planned for m in moves) else ())

    def _forward(self, forwards: Mapping[str, Forward]) -> Mapping[str, str]:
        def in_use() -> set[str]:
            ours = (mount for mount in self._tables().mounts if mount.is_of_our_network)
            return {mount.address for mount in ours if mount.options.is_tcp}

        before = self._firewall.forwards()
        self._mover.redirector.forward(forwards, in_use)
        if before.keys() != forwards.keys():
            self.gate.keep(may_load=True)
        return self._firewall.forwards()

    def _reclaim_locks(self, mount: Mount, root: bytes) -> bool:
        return self._mover.locking.reclaim(mount, root, self.insight.evidence)

    def _free_locks(self, mount: Mount) -> None:
        self._mover.locking.free(mount, self.observe)

    def flush(self, mount: Mount, timeout: float) -> bool:
        child.call(f"flushing {mount.mountpoint}", timeout, libc.sync_file_system, mount.mountpoint)
        return True

    def end_redirects(self) -> None:
        self._mover.repoint_the_redirected(self.observe().nfs)
        self._free_addresses()

    def uninstall(self) -> None:
        self._firewall.fence((), ())
        if self._firewall.forwards():
            self._forward({})
        self._free_addresses()

    def leftovers(self) -> Sequence[str]:
        forwards = [
            f"{address} stays forwarded to {target or 'nowhere'}, whatever its name gives, until "
            "guestinit runs again; `guestinit clean` ends that"
            for address, target in self._firewall.forwards().items()
            if target != address
        ]
        return forwards + [
            f"{mount.mountpoint} reaches {mount.address} by a redirect, and would hang after a "
            "firewall reload until guestinit runs again; a remount ends that"
            for mount in self.observe().nfs
            if mount.mountpoint and mount.is_redirected
        ]

    def let_go(self) -> None:
        self._firewall.let_go()

    def reconnect(self, mount: Mount) -> None:
        self._mover.reconnect(mount)

    def tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        try:
            mounting.clear(self.staging, nfsfs.read_tables(self.root).mounts)
        finally:  # a stage that is in use must not keep a redirect alive
            self._detached.save()
            self._mover.tidy()
            self.gate.keep(may_load=True)
            self._mover.redirector.finish()

    def prepare(self, table: MountTable) -> None:
        self.gate.prepare(table.nfs)
        self._mover.redirector.prepare(table.nfs)

    def requirements(self) -> Sequence[Check]:
        return mounting.checks(self.root)

    def checks(self) -> Sequence[Check]:
        ways = {
            "repoint": self._mover.repointer.is_supported() or machine.kernel_version() >= (5, 14),
            "redirect": self._firewall.is_installed,
            "remount": self.config.strategy == "remount",
        }
        usable = [way for way, ok in ways.items() if ok and self.config.strategy in ("auto", way)]
        moves = Check("moves", True, f"by {' or '.join(usable)}")
        if not usable:
            fix = "install nftables, or use Linux 5.14 or later"
            moves = Check("moves", False, "only by remounting an idle volume", fix)
        elif usable == ["repoint"]:
            risk = "by repoint, after which a version 4.1 or 4.2 server cannot recall a delegation"
            fix = 'install nftables, and leave `strategy = "auto"`'
            moves = Check("moves", True, risk, fix, warning=True)
        fences = Check("fence", True, "the kernel is kept from addresses that are in doubt")
        if not self.firewall:
            risk = "none: a server that takes over a volume's address can make its writers fail"
            fix = "set `fence = true`" if self._firewall.is_installed else "install nftables"
            fences = Check("fence", True, risk, fix, warning=True)
        kernels = [moves, *abilities.checks(self.root), fences, self.gate.check()]
        return [*self.requirements(), *kernels, *wiring.checks(self.root)]

    def _free_addresses(self) -> None:
        """A redirect must go before the gate that guards it."""
        if self.gate.is_in_use():
            self._mover.tidy()
            self.gate.keep()
        else:
            self._mover.keep_redirects()

    def _tables(self) -> nfsfs.Tables:
        return self._detached.restore(self._namespaces.reveal(nfsfs.read_tables(self.root)))
