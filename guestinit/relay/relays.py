"""Sets relays up, finds them again, and takes them down. docs/architecture.md gives the reasons.

The record of a relay is its address, an object such as `lo0/guestinitrelay1a2b3c4d`, together with
the running process's table. An address that the table lacks is released.
"""

import logging
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from guestinit.errors import GuestinitError
from guestinit.illumos import ipadm
from guestinit.model import PORTMAPPER_PORT, Fence, Mount, Move, Route, is_address, is_beneath
from guestinit.nfs import confirm, locks, rpc
from guestinit.relay.client import Client, Entry
from guestinit.runtime import backoff, child, routes

log = logging.getLogger(__name__)

_PREFIX = "lo0/guestinitrelay"
_START_TIMEOUT, _REWRITE_TIMEOUT, _CONNECT_TIMEOUT = 15, 2, 2  # seconds
# For I/O to get through. The client sleeps for 10 s when it loses a connection.
_ONCE_WOKEN, _UNWOKEN = 20, 80


class Relays:
    def __init__(self, root: Path, ipadm_path: Path, service: Callable[[bool], None]) -> None:
        """`service` has init start or stop the relay's process."""
        self._client, self._ipadm, self._service = Client(root), str(ipadm_path), service
        self._lock = threading.RLock()
        self._unconfirmed: set[str] = set()
        rpc.is_relayed = lambda address: address in self._client.relays() and _is_up(address)

    def place(self, mounts: Sequence[Mount]) -> tuple[Mount, ...]:
        """Gives relayed mounts the address that they really reach."""
        with self._lock:
            entries, table = self._entries(mounts), self._client.table()
            is_running = table and table.is_fence and child.is_alive(table.pid)
            whole = {*filter(_is_up, entries)} - self._unconfirmed if is_running else ()

        def placed(mount: Mount) -> Mount:
            if (old := mount.address) not in entries:
                return mount
            route = Route("relay", f"relayed from {old}", old, "whole" if old in whole else "torn")
            return mount._replace(address=entries[old].target, first_address=old, route=route)

        return tuple(map(placed, mounts))

    def start(self, mounts: Sequence[Mount]) -> None:
        """Has the process ready. It would hang itself if it had anything on a volume."""
        needed = (sys.executable, os.__file__, __file__, self._client.folder)
        for mount in mounts:
            if any(is_beneath(os.path.abspath(path), mount.mountpoint) for path in needed):
                raise GuestinitError(f"Python or guestinit is installed on {mount.mountpoint}")
        with self._lock:
            if (table := self._client.table()) and not table.is_fence:
                self._service(False)
            if not self._client.answers():
                self._service(True)
                if not backoff.until(self._client.answers, _START_TIMEOUT):
                    raise GuestinitError("the service guestinit-relay did not start")

    def move(self, move: Move, mounts: Sequence[Mount], wake: Callable[[str], None]) -> None:
        first, patience = move.mounts[0], _ONCE_WOKEN
        old = first.first_address or first.address
        if move.address == old:
            self._release(old)
            confirm.await_io([move], patience)
            return
        entry = _entry(move.mounts, move.address)
        with self._lock:
            was_up = _is_up(old)
            try:
                self.start(mounts)
                self._unconfirmed.add(old)
                if not was_up:
                    self._raise(old)
                # A new target has just been proven, which counts for a connection made at once.
                proven = 0 if move.address == first.address else time.monotonic() + _CONNECT_TIMEOUT
                self._client.point(old, entry, proven)
            except GuestinitError:
                if not first.is_relayed:
                    with suppress(GuestinitError):  # then `tidy` does
                        self._release(old)
                raise
        try:
            if not was_up:
                wake(old)
        except OSError as error:
            log.warning("%s: its calls may wait for a minute: %s", first.mountpoint, error)
            patience = _UNWOKEN
        confirm.await_io([move], patience)
        self._unconfirmed.discard(old)

    def fence(self, fences: Collection[Fence], proven: Mapping[str, float]) -> None:
        """A relay that cannot be told passes nothing, so that is no failure."""
        known = {fence.address: fence.is_closed for fence in fences if fence.is_closed is not None}
        with self._lock, suppress(GuestinitError):
            for old, entry in self._client.relays().items():
                if entry.target in known:
                    self._client.point(old, entry, proven.get(entry.target, 0), known[entry.target])

    def refresh(self, mount: Mount, mounts: Sequence[Mount]) -> None:
        """A server that has restarted may have its lock manager on another port."""
        with self._lock:
            group = [each for each in self.place(mounts) if each.group == mount.group]
            if group and group[0].address == mount.address:
                self._client.point(mount.first_address, _entry(group, mount.address))

    @contextmanager
    def bypassing(self, address: str, may_interrupt: bool) -> Iterator[None]:
        """Lets this zone reach whoever really has the address. Relayed calls wait meanwhile."""
        with ExitStack() as stack:
            if address in (*self._unconfirmed, *self._taken()):
                if not may_interrupt:
                    raise GuestinitError(f"this zone has taken {address} for a relay")
                stack.enter_context(self._lock)
                if _is_up(address):  # unless it was released meanwhile
                    ipadm.run(self._ipadm, "down-addr", "-t", _name(address))
                    stack.callback(ipadm.run, self._ipadm, "up-addr", "-t", _name(address))
            yield

    def tidy(self, mounts: Sequence[Mount]) -> None:
        """Releases what no mount uses. `mounts` are as the kernel has them."""
        with self._lock:
            used = self._entries(mounts).keys() & {mount.address for mount in mounts}
            for address in {*self._objects(mounts), *self._client.relays()} - used:
                self._release(address)
            if not used and self._client.answers():
                self._service(False)

    def leftovers(self) -> list[str]:
        return [
            f"The relay from {address} to {entry.target} stays, with its process and the address "
            f"{_name(address)}: files are open through it. Without the daemon, they hang once that "
            f"server drops its connection. Once its volumes are unmounted, run "
            f"`{self._ipadm} delete-addr {_name(address)}` and stop guestinit-relay, or reboot."
            for address, entry in self._taken().items()
        ]

    def _taken(self) -> dict[str, Entry]:
        """The table may be from before a reboot, which takes the addresses away."""
        return {old: each for old, each in self._client.relays().items() if routes.is_local(old)}

    def _entries(self, mounts: Sequence[Mount]) -> dict[str, Entry]:
        if not self._client.table() and self._objects(mounts):
            backoff.until(self._client.table, _REWRITE_TIMEOUT)
        return self._taken()

    def _objects(self, mounts: Sequence[Mount]) -> set[str]:
        """Runs ipadm only at signs of a relay. A zone that mounts from itself need not have one."""
        addresses = filter(is_address, {mount.address for mount in mounts})
        signs = self._client.table() or any(map(routes.is_local, addresses))
        return self._list() if signs and os.path.exists(self._ipadm) else set()

    def _list(self) -> set[str]:
        rows = ipadm.show("show-addr", "addrobj,addr", self._ipadm)
        return {text.partition("/")[0] for name, text in rows if name.startswith(_PREFIX)}

    def _raise(self, address: str) -> None:
        placed, name = f"{address}/{128 if ':' in address else 32}", _name(address)
        try:
            ipadm.run(self._ipadm, "create-addr", "-t", "-T", "static", "-a", placed, name)
        except GuestinitError:
            if address not in self._list():
                raise
            ipadm.run(self._ipadm, "up-addr", "-t", name)

    def _release(self, address: str) -> None:
        """The relay first, whose resets can reach the kernel only while the address is there."""
        with self._lock:
            self._unconfirmed.discard(address)
            if self._client.answers():
                self._client.point(address, Entry())
            if address in self._list():
                ipadm.run(self._ipadm, "delete-addr", _name(address))


def _name(address: str) -> str:
    return f"{_PREFIX}{zlib.crc32(address.encode()):08x}"


def _is_up(address: str) -> bool:
    """illumos lets an address that is down be bound, but does not route to it."""
    return routes.source_for(address) == address


def _entry(mounts: Sequence[Mount], target: str) -> Entry:
    """Version 3's client finds the lock manager through the portmapper."""
    ports = {mount.port for mount in mounts}
    if any(mount.version == 3 and not mount.options.local_locks for mount in mounts):
        ports.add(PORTMAPPER_PORT)
        with suppress(GuestinitError):  # it may come later, and then `refresh` finds it
            ports.add(locks.lock_manager(target).port)
    return Entry(target, frozenset(ports), min(mount.port for mount in mounts))
