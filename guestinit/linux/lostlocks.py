"""Finds the locks that a program still believes in, and that its server does not have.

/proc/locks goes on showing them. On version 4 the kernel logs a loss, but also when a program was
only waiting for a lock as the others were reclaimed, so its counters have to agree. On version 3
nobody is told, and the server has to be asked.
"""

import math
import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Optional

from cachetools import TTLCache

from guestinit.errors import GuestinitError
from guestinit.linux import mountstats
from guestinit.linux.kmsg import Complaint, KernelLog
from guestinit.linux.locktable import Lock, LockTable
from guestinit.model import Mount, MountTable
from guestinit.nfs import locks, lockstate
from guestinit.nfs.locks import Holder
from guestinit.nfs.lockstate import Change, Run
from guestinit.runtime.store import Store, read_text

_FILE = "lost-locks.json"
# An idle client hears of a restart when it next renews its lease, and a grace period may follow.
_RECOVERY, _RECLAIM = 200, 10  # seconds
_CAUSES = {
    Change.NONE: "their lease at {} ran out",
    Change.RESTART: "{} is a new instance of the server, and its grace period was over",
    Change.SERVER: "{} is another server, which does not know them",
    Change.UNKNOWN: "{} no longer knows them, and it is too late to reclaim them",
}


class Calls(NamedTuple):
    """How many of these the kernel has made for a version 4 mount."""

    recoveries: int = 0  # with which it sets up or checks its state
    reopened: int = 0  # opens by handle, as a reclaim is
    refused: int = 0  # those that failed
    locks: int = 0  # that were granted or reclaimed


class _Watch(NamedTuple):
    run: Optional[Run] = None  # who last answered for a mount
    change: Change = Change.NONE  # from the one that granted its locks
    since: Optional[float] = None  # when a move or a new connection put those in doubt
    calls: Calls = Calls()  # before that


class _Loss(NamedTuple):
    lock: Lock
    cause: str


class _Stored(NamedTuple):
    watches: dict[str, _Watch]  # by device, whose numbers the kernel reuses
    losses: list[_Loss]
    line: Optional[int]  # the last of the kernel's complaints that has been looked into


def read_calls(proc: Path) -> dict[str, Calls]:
    """By mountpoint."""
    found = {}
    for path, section in mountstats.sections(proc):
        made = mountstats.operations(section)
        if "OPEN_NOATTR" in made:
            checks = ("SETCLIENTID", "EXCHANGE_ID", "TEST_STATEID")
            recoveries = sum(made[name][0] for name in checks if name in made)
            (opens, refused), (asked, denied) = made["OPEN_NOATTR"], made["LOCK"]
            found[path] = Calls(recoveries, opens - refused, refused, asked - denied)
    return found


def is_reclaimed(change: Change, before: Calls, now: Calls) -> bool:
    is_granted = now.reopened > before.reopened and now.refused == before.refused
    return is_granted and change is not Change.NONE


def is_lost(change: Change, before: Calls, now: Calls) -> Optional[bool]:
    """Once the kernel has complained of a version 4 mount's server, perhaps for another mount.

    None if what looks like a refused reclaim may be a program's own open.
    """
    if now.recoveries == before.recoveries or is_reclaimed(change, before, now):
        return False
    if change is Change.RESTART:  # it may still be reclaiming, whatever it has been refused
        return None if now.refused > before.refused else False
    return None if change is not Change.NONE and now.locks > before.locks else True


class LostLocks:
    def __init__(self, root: Path, store: Store, table: LockTable) -> None:
        self._proc, self._store, self._table = root / "proc", store, table
        self._watches, losses, self._line = store.read(_FILE, _Stored) or _Stored({}, [], None)
        self._causes: dict[Lock, str] = dict(losses)
        self._log = KernelLog(root / "dev/kmsg")
        self._is_acting = False  # a command that only looks asks no server, and saves nothing
        self._moved: set[str] = set()  # devices, under a lock and since the last connection
        self._is_up_to_date = False  # with the kernel's log
        self._noting = threading.RLock()
        self._met: TTLCache[tuple[str, int], Optional[Run]] = TTLCache(256, 0.5)

    def expect(self, mounts: Iterable[Mount]) -> None:
        """Before a move, which the kernel may notice sooner than we reconnect."""
        for device in {lock.device for lock in self._table.held(mounts)}:
            self._skip_old_complaints()
            self._moved.add(device)
            self._update(device, since=time.monotonic())

    def reconnected(self, mount: Mount) -> Change:
        """Notes who answers for the mount now, and returns how that differs for its locks."""
        self._skip_old_complaints()
        self._is_acting = True
        if mount.options.local_locks:
            return Change.NONE
        now, held = self._meet(mount), self._table.lasting([mount])
        with self._noting:
            watch = self._watches.get(mount.device, _Watch())
            change = lockstate.compare(watch.run, now)
            # The kernel reclaims nothing in another scope, and may be slow to say so.
            if change is Change.SERVER and mount.minor_version and mount.device in self._moved:
                self._lose(mount, held, change)
            self._moved.discard(mount.device)
            now = now or watch.run
            if not self._table.held([mount]):
                self._watches[mount.device] = _Watch(now)
            else:
                change = watch.change if change is Change.NONE else change
                self._update(mount.device, run=now, change=change, since=time.monotonic())
            self._save()
        return change

    def reclaiming(self, mount: Mount) -> None:
        """From now on a lock that the version 3 server has may be ours."""
        self._update(mount.device, change=Change.UNKNOWN)

    def test(self, mount: Mount, change: Change, has_moved: bool) -> bool:
        """Outside a grace period: whether a version 3 server lacks the mount's locks.

        A new instance at a new address cannot have heard of them, so there a lock is a rival's.
        """
        if change is Change.NONE:
            return False
        manager, lost = locks.lock_manager(mount.address), self._table.lasting([mount])
        is_new = has_moved and change is not Change.UNKNOWN
        kept = {Holder.US} if is_new else {Holder.US, Holder.UNNAMED}
        # Some releases of Linux's server overlook shared locks when they are asked.
        lost = {lock for lock in lost if is_new or not lock.is_shared}
        for _ in range(2):  # a busy program may have been between two locks
            lost = {
                lock
                for lock, file in self._table.files(lost).items()
                if file.handle
                if locks.test(manager, file.handle, file.owner, lock.start) not in kept
            } & self._table.held([mount])
        self._update(mount.device, change=Change.NONE)
        self._lose(mount, lost, change)
        return bool(lost)

    def survey(self, table: MountTable, lasting: Collection[Lock]) -> MountTable:
        """A loss is told for as long as the kernel shows the lock."""
        mounts = {mount.device: mount for mount in reversed(table.nfs)}
        if self._is_acting:
            self._read_log(mounts, lasting)
        with self._noting:
            held = self._table.held(table.nfs) if self._causes else ()
            self._causes = {lock: why for lock, why in self._causes.items() if lock in held}
            locked = {lock.device for lock in lasting if lock not in self._causes}
            if self._is_acting:
                self._settle([mounts[device] for device in locked])
                self._save()
            recovering = (at for at in locked if self._watches.get(at, _Watch()).since)
            return table._replace(lost_locks=self._told(), recovering=frozenset(recovering))

    def _skip_old_complaints(self) -> None:
        """What the kernel said before we ever ran is not about these locks."""
        with self._noting:
            if self._line is None:
                self._line = max((each.number for each in self._log.complaints()), default=0)
                self._is_up_to_date = True

    def _read_log(self, mounts: Mapping[str, Mount], held: Collection[Lock]) -> None:
        """What it said while the daemon was stopped is not about a holder that began later."""
        with self._noting:
            said, line = [*self._log.complaints()], self._line or 0
            self._line = max([line, *(complaint.number for complaint in said)])
            was_up_to_date, self._is_up_to_date = self._is_up_to_date, True
        if news := [each for each in said if each.number > line]:
            if not was_up_to_date:
                held = [lock for lock in held if self._began(lock.pid) < news[-1].time]
            self._look_into(news, mounts, held)

    def _began(self, pid: int) -> float:
        """In seconds since boot, or 0 if it is not known."""
        fields = read_text(self._proc / f"{pid}/stat").rpartition(")")[2].split()
        return int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else 0

    def _look_into(
        self, complaints: Sequence[Complaint], mounts: Mapping[str, Mount], held: Collection[Lock]
    ) -> None:
        calls = read_calls(self._proc)
        hosts, pids = {c.host for c in complaints if not c.pid}, {c.pid for c in complaints}
        for mount in (mounts[device] for device in {lock.device for lock in held}):
            own = [lock for lock in held if lock.device == mount.device]
            if mount.version == 3:
                own = [lock for lock in own if lock.pid in pids or (lock.pid < 0 and any(pids))]
                if own and (change := self.reconnected(mount)) is not Change.NONE:
                    self._lose(mount, own, change)
            elif hosts & {"", *self._names_of(mount)}:
                change, now = self.reconnected(mount), calls.get(mount.mountpoint)
                before = self._watches.get(mount.device, _Watch()).calls
                verdict = is_lost(change, before, now) if now else None
                if verdict or (verdict is None and not self._are_kept(mount, own)):
                    self._lose(mount, own, change)
                    self._update(mount.device, change=Change.NONE, since=None, calls=now or before)

    def _are_kept(self, mount: Mount, held: Iterable[Lock]) -> bool:
        """They are lost together, so one that the server has speaks for all."""
        with suppress(GuestinitError):
            return any(
                lockstate.keeps_lock(mount, file.handle, file.owner, lock.start)
                for lock, file in islice(self._table.files(set(held)).items(), 4)
            )
        return False

    def _settle(self, locked: Sequence[Mount]) -> None:
        """Ends the doubts that are over, so that they do not colour the next."""
        calls = cache(partial(read_calls, self._proc))
        for mount in locked:
            watch = self._watches.get(mount.device, _Watch())
            if watch.since is None and (watch.calls.locks or mount.version == 3):
                continue
            lasted = time.monotonic() - watch.since if watch.since else math.inf
            now = calls().get(mount.mountpoint, Calls()) if mount.version == 4 else Calls()
            if lasted > (_RECLAIM if is_reclaimed(watch.change, watch.calls, now) else _RECOVERY):
                self._update(mount.device, change=Change.NONE, since=None, calls=now)

    def _told(self) -> dict[str, str]:
        alike: dict[tuple[str, str], list[Lock]] = {}
        for lock, cause in sorted(self._causes.items()):
            alike.setdefault((lock.device, cause), []).append(lock)
        told: dict[str, str] = {}
        for (device, cause), lost in alike.items():
            sentence = f"the locks of {self._table.whose(lost)} are lost: {cause}"
            told[device] = "; ".join(filter(None, [told.get(device), sentence]))
        return told

    def _lose(self, mount: Mount, lost: Iterable[Lock], change: Change) -> None:
        with self._noting:
            self._causes = dict.fromkeys(lost, _CAUSES[change].format(mount.address)) | self._causes
            self._save()

    def _meet(self, mount: Mount) -> Optional[Run]:
        """Once for all the mounts that reconnect together."""
        server = mount.address, mount.port
        with self._noting, suppress(KeyError):
            return self._met[server]
        met = None
        with suppress(GuestinitError):
            met = lockstate.meet(*server)
        with self._noting:
            self._met[server] = met
        return met

    def _names_of(self, mount: Mount) -> set[str]:
        """A mount that shares the kernel's client goes by the name of the first."""
        address = ip_address(mount.first_address).packed.hex()
        rows = map(str.split, read_text(self._proc / "fs/nfsfs/servers").splitlines())
        return {mount.host, *(row[-1] for row in rows if address in row)}

    def _update(self, device: str, **fields: Any) -> None:
        with self._noting:
            self._watches[device] = self._watches.get(device, _Watch())._replace(**fields)

    def _save(self) -> None:
        losses = [_Loss(*each) for each in self._causes.items()]
        self._store.write(_FILE, _Stored(self._watches, losses, self._line))
