"""Takes locks through a move. docs/architecture.md gives the reasons.

A version 3 server files a lock under both addresses of the connection that asked for it. Once
either has changed the lock is stranded: its holder can neither change nor release it. The server
frees it only on hearing that the guest has restarted, and then frees all from that address.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from guestinit.errors import GuestinitError, LockedError
from guestinit.linux import evidence, sockets
from guestinit.linux.firewall.holds import Hold
from guestinit.linux.firewall.owner import Firewall
from guestinit.linux.locktable import Lock, LockTable
from guestinit.linux.lostlocks import LostLocks, read_calls
from guestinit.model import Identity, Mount, MountTable, Move, is_same_family
from guestinit.nfs import locks, translation
from guestinit.nfs.dialect import GoneError
from guestinit.nfs.locks import Service
from guestinit.nfs.rpc import Connection, RefusedError, SilentError
from guestinit.nfs.security import secure
from guestinit.nfs.v3 import Version3
from guestinit.runtime import backoff, child, routes
from guestinit.runtime.store import Store

_FILE = "locks.json"
_SETTLE, _TIMEOUT, _LOOKED_FOR, _LAPSES_AFTER = 0.1, 2, 6, 30  # seconds
_LONGEST_GRACE = 100

_Evidence = Callable[[Sequence[Mount]], Mapping[Mount, Identity]]


class _Ends(NamedTuple):
    server: str
    guest: str  # "" with no route


class _Stored(NamedTuple):
    filed: dict[str, frozenset[_Ends]]  # by a mount's first address: where it may have locks
    fresh: dict[str, float]  # by server address: when locks may last have been reclaimed there
    verifiers: Mapping[str, bytes] = {}  # by first address: the server's, when they last were


class Locking:
    def __init__(self, root: Path, store: Store, firewall: Firewall) -> None:
        self._firewall = firewall
        self._root = root
        self._store = store
        self._filed, self._fresh, self._verifiers = store.read(_FILE, _Stored) or _Stored({}, {})
        self._noting, self._clearing = threading.RLock(), threading.Lock()
        self._table = LockTable(root / "proc")
        self._lost = LostLocks(root, store, self._table)
        self.held = self._table.held

    def survey(self, read: Callable[[], MountTable]) -> MountTable:
        """Notes what has become of its mounts' locks, and adds that to it."""
        noted = self._filed
        table = read()
        lasting = self._table.look(mount for mount in table.nfs if mount.is_of_our_network)
        devices = {lock.device for lock in lasting}
        locked = {
            m.device: self._whose([lock for lock in lasting if lock.device == m.device], m.version)
            for m in table.nfs
            if m.device in devices
        }
        table = self._lost.survey(table, lasting)
        return table._replace(stranded=self._refile(table.nfs, noted), locked=locked)

    @contextmanager
    def moving(self, moves: Sequence[Move], mounts: Sequence[Mount]) -> Iterator[None]:
        """Raises LockedError unless the planned ones can be made with no lock held."""
        members = [(mount, move) for move in moves for mount in _locking(move.mounts)]
        have_locked = self._have_locked([mount for mount, _ in members])
        users = [(mount, move) for mount, move in members if mount.first_address in have_locked]
        planned = [mount for mount, move in users if move.planned]
        for mount, move in users:
            self._freshen(move.address)
            self._note(mount, {*self._filed_under(mount), _ends(mount.address)}, save=False)
        self.save()
        self._require_none(self.held(_changing_server(moves)), 4)
        self._lost.expect(m for move in moves if not move.is_same_server for m in move.mounts)
        with ExitStack() as stack:
            is_cleared = False
            if planned:
                try:
                    is_cleared = all(
                        locks.hears_statd(address) and not translation.doubt(mount)
                        for address, mount in _by_address(planned).items()
                    )
                    stack.enter_context(self._unlocked(planned, mounts, is_cleared))
                except LockedError:
                    raise
                except GuestinitError:  # with no way to hold calls, a look will have to do
                    self._require_none(self.held(planned))
                    is_cleared = False
            yield
            for mount, move in users:
                if move.planned and not self.held([mount]):
                    left = self._filed_under(mount) - {_ends(mount.address)}
                    self._note(mount, {_ends(move.address), *(() if is_cleared else left)})

    def require_free(self, moves: Sequence[Move], is_held: bool) -> None:
        """The last look before the switch, for version 4 locks that another server would lack."""
        if mounts := _changing_server(moves):
            time.sleep(_SETTLE)  # the kernel shows a lock only after its taker has woken
            self._require_none(self.held(mounts), 4)
            calls = {} if is_held else read_calls(self._root / "proc")
            if any(calls[m.mountpoint].locks for m in mounts if m.mountpoint in calls):
                raise LockedError("locks have been used, and nftables cannot hold back new ones")

    def forget_unmounted(self, read: Callable[[], MountTable]) -> None:
        noted = self._filed
        self._refile(read().nfs, noted)

    def free(self, mount: Mount, read: Callable[[], MountTable]) -> None:
        """Its stranded locks, if it has any."""
        noted, mounts = self._filed, read().nfs
        if mount.device not in self._refile(mounts, noted):
            return
        lost = {ends for ends in self._filed_under(mount) if _is_lost(ends)}
        if lost != self._filed_under(mount) - {_ends(mount.address)}:
            if doubt := translation.doubt(mount):
                raise GuestinitError(f"{doubt}, so other guests' locks might be freed too")
            with self._unlocked([mount], mounts, clear=True):
                if not locks.hears_statd(mount.address):  # another statd than Linux's may manage
                    raise GuestinitError("the server's lock manager takes no UDP, as statd needs")
                self._note(mount, {*lost, _ends(mount.address)})
        for ends in lost:  # another guest may have that address now, and locks of its own
            raise GuestinitError(f"they were taken from {ends.guest}, which this guest has lost")

    def reclaim(self, mount: Mount, root: bytes, known: _Evidence) -> bool:
        """A server that has restarted tells our statd, which knows only its first address and
        ignores the news. True if it is in its grace period, and the kernel has been told."""
        change = self._lost.reconnected(mount)
        if not (root and self.held(_locking([mount]))):
            return False
        if not locks.is_in_grace(locks.lock_manager(mount.address), root):
            if self._lost.test(mount, change, has_moved=len(self._filed_under(mount)) > 1):
                self._note(mount, {_ends(mount.address)})  # what it does not have is not stranded
            return False
        self._lost.reclaiming(mount)
        # A second move may fall in the same grace period, and strand what was just reclaimed.
        self._freshen(mount.address)
        filed = {ends for ends in self._filed_under(mount) if ends.server in self._fresh}
        filed.add(_ends(mount.address))
        verifier = _write_verifier(mount, known)
        # Asking again would then be refused, and the kernel never reclaims such a lock again.
        if len(filed) > 1 and verifier and verifier == self._verifiers.get(mount.first_address):
            return False
        locks.reclaim(self._root, mount.first_address)
        with self._noting:
            self._verifiers = {**self._verifiers, mount.first_address: verifier}
        self._note(mount, filed)
        return True

    def save(self) -> None:
        with self._noting:
            self._store.write(_FILE, _Stored(self._filed, self._fresh, self._verifiers))

    def _refile(self, mounts: Sequence[Mount], noted: Mapping[str, object]) -> frozenset[str]:
        """Returns the devices with stranded locks. `noted` is from before `mounts` were read: a
        note that has changed since may know of a move that they do not show.

        An unlock that a move cut off leaves no trace here, so any use of locks counts.
        """
        mounts = _locking(mount for mount in mounts if mount.is_of_our_network)
        have_locked = cache(partial(self._have_locked, mounts))
        clients = {mount.first_address: mount for mount in mounts}
        with self._noting:
            spared = {first for first, ends in self._filed.items() if ends != noted.get(first)}
            kept = spared.union(clients)
            self._filed = {first: at for first, at in self._filed.items() if first in kept}
            self._verifiers = {first: v for first, v in self._verifiers.items() if first in kept}
            for first, mount in clients.items():
                filed, now = self._filed_under(mount), _ends(mount.address)
                if first in spared or not now.guest:  # with no route there is no telling
                    continue
                # Nothing can be freed under a lost address, so a mere doubt of that is dropped.
                lost = {ends for ends in filed if now not in filed and _is_lost(ends)}
                if lost and not self.held(m for m in mounts if m.first_address == first):
                    filed -= lost
                if filed - {now} and first not in have_locked():
                    filed = frozenset()
                self._note(mount, {*filed, now}, save=False)  # a command that looks comes here too
            return frozenset(m.device for m in mounts if len(self._filed_under(m)) > 1)

    @contextmanager
    def _unlocked(
        self, chosen: Sequence[Mount], mounts: Sequence[Mount], clear: bool
    ) -> Iterator[None]:
        """Yields once their servers have no lock of ours, and lets none be taken until it ends.
        Unless they may be told to `clear` all from our address, no call may be under way either."""
        servers = _by_address(chosen)
        mounts = [*chosen, *_locking(mounts)]
        services = {at: (locks.lock_manager(at), locks.statd(at)) for at in servers}
        # A server may have several addresses, and would free the locks taken at any of them.
        locked = {lock.device for lock in self.held(mounts)}
        others = {m.address: m for m in mounts if m.device in locked and m.address not in servers}
        apart = {
            address
            for address, other in others.items()
            if all(_is_another_server(other, servers[at], *services[at]) for at in servers)
        }
        near = [mount for mount in mounts if mount.address not in apart]
        self._require_none(self.held(m for m in near if m.address not in servers))

        ports = {manager.port for manager, _ in services.values()}
        targets = [mount._replace(port=port) for mount in near for port in ports]

        def settle() -> None:
            for manager, _ in services.values():
                manager.call()  # answered after the calls that got past the hold
            time.sleep(_SETTLE)

        self._await_none(near)
        with self._clearing, self._firewall.holding("locks", Hold(targets, _LAPSES_AFTER)):
            settle()
            self._require_none(self.held(near))
            # Whoever waits for a lock, or has not yet heard that it got one, now asks again.
            for first in {mount.first_address for mount in chosen}:
                locks.reclaim(self._root, first)
            settle()
            self._require_none(self.held(near))
            for mount in servers.values():
                manager, statd = services[mount.address]
                if clear:
                    self._announce_our_restart(mount, statd)
                elif _is_calling(manager):
                    raise LockedError("a version 3 lock is being asked for or released")
            settle()
            yield

    def _await_none(self, mounts: Sequence[Mount]) -> None:
        """A program that a stranded lock holds up lets go of its others only between its tries."""
        if not backoff.until(lambda: not self.held(mounts), _LOOKED_FOR):
            self._require_none(self.held(mounts))

    def _announce_our_restart(self, mount: Mount, statd: Service) -> None:
        """By address, since another guest may have our host name."""
        filed = {*self._filed_under(mount), _ends(mount.address)}
        statd.call()
        try:
            for address in {ends.guest for ends in filed if ends.guest and not _is_lost(ends)}:
                locks.announce_restart(statd, address)
                if ":" not in address:  # Ganesha 3 knows it only in this spelling
                    locks.announce_restart(statd, f"::ffff:{address}")
        except SilentError:
            time.sleep(_LAPSES_AFTER / 2)  # it may yet act on it
            raise

    def _require_none(self, held: Collection[Lock], version: int = 3) -> None:
        if held:
            raise LockedError(self._whose(held, version))

    def _whose(self, held: Collection[Lock], version: int = 3) -> str:
        return f"a version {version} lock is held by {self._table.whose(held)}"

    def _have_locked(self, mounts: Sequence[Mount]) -> set[str]:
        """Their first addresses."""
        locked = {lock.device for lock in self.held(mounts)}
        holding = {mount.first_address for mount in mounts if mount.device in locked}
        return holding.union(locks.monitored(self._root) if mounts else ())

    def _filed_under(self, mount: Mount) -> frozenset[_Ends]:
        return self._filed.get(mount.first_address) or frozenset([_ends(mount.first_address)])

    def _freshen(self, address: str) -> None:
        now = time.monotonic()
        with self._noting:
            recent = {at: then for at, then in self._fresh.items() if now < then + _LONGEST_GRACE}
            self._fresh = {**recent, address: now}

    def _note(self, mount: Mount, filed: Iterable[_Ends], save: bool = True) -> None:
        with self._noting:
            self._filed = {**self._filed, mount.first_address: frozenset(filed)}
        if save:
            self.save()


def _ends(address: str) -> _Ends:
    return _Ends(address, routes.source_for(address) or "")


def _is_lost(ends: _Ends) -> bool:
    return bool(ends.guest) and not routes.is_local(ends.guest)


def _locking(mounts: Iterable[Mount]) -> list[Mount]:
    return [mount for mount in mounts if mount.version == 3 and not mount.options.local_locks]


def _by_address(mounts: Iterable[Mount]) -> dict[str, Mount]:
    return {mount.address: mount for mount in sorted(mounts, key=lambda m: bool(m.export))}


def _changing_server(moves: Iterable[Move]) -> list[Mount]:
    """The version 4 mounts that are planned to go where their locks are not known."""
    leaving = (move for move in moves if move.planned and not move.is_same_server)
    return [mount for move in leaving for mount in move.mounts if mount.version == 4]


def _is_calling(manager: Service) -> bool:
    """Under a hold, a call waits in its socket."""
    return any(sockets.awaiting_acknowledgement(routes.family(manager.address), manager.port))


def _write_verifier(mount: Mount, known: _Evidence) -> bytes:
    """Empty if the server gives it for none of the files that are open."""
    with suppress(GuestinitError, KeyError):
        files = known([mount])[mount].witnesses[:4]
        with closing(Connection(mount.address, mount.port, _TIMEOUT)) as connection:
            server = Version3(secure(connection, 3, mount.security))
            for file in files:
                with suppress(RefusedError):
                    return server.write_verifier(file.handle, file.owner)
    return b""


def _is_another_server(other: Mount, mount: Mount, manager: Service, statd: Service) -> bool:
    """It is if its lock services have other ports, or it does not know our volume."""
    with suppress(GuestinitError):
        ports = locks.lock_manager(other.address).port, locks.statd(other.address).port
        if ports != (manager.port, statd.port) and is_same_family(other.address, mount.address):
            return True
        root = child.call(f"reaching {mount.mountpoint}", _TIMEOUT, evidence.describe, mount)
        with closing(Connection(other.address, other.port, _TIMEOUT)) as connection:
            try:
                if root:
                    Version3(connection).attributes(root.handle)
            except GoneError:
                return True
    return False
