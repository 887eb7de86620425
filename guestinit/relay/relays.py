"""Sets relays up, finds them again, and takes them down. docs/architecture.md gives the reasons.

The record of a relay is its address, an object such as `lo0/guestinitrelay1a2b3c4d`, together with
the running process's table. An address that the table lacks is released.
"""

import logging
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from guestinit.errors import GuestinitError
from guestinit.illumos import ipadm
from guestinit.model import PORTMAPPER_PORT, Mount, Move, Route, is_address, is_beneath
from guestinit.nfs import confirm, locks
from guestinit.relay import wake
from guestinit.relay.client import Client, Entry
from guestinit.runtime import backoff, routes

log = logging.getLogger(__name__)

_PREFIX = "lo0/guestinitrelay"
_START_TIMEOUT, _REWRITE_TIMEOUT = 15, 2  # seconds


class Relays:
    def __init__(self, root: Path, ipadm_path: Path, service: Callable[[bool], None]) -> None:
        """`service` has init start or stop the relay's process."""
        self.client = Client(root)
        self._ipadm = str(ipadm_path)
        self._service = service
        self._lock = threading.RLock()
        self._objects: dict[str, bool] = {}  # our addresses, and whether each is up
        self._listed_for: object = None
        self._unconfirmed: set[str] = set()

    def place(self, mounts: Sequence[Mount]) -> tuple[Mount, ...]:
        """Gives relayed mounts the address that they really reach."""
        entries = self._entries(mounts)
        is_running = bool(entries) and self.client.is_running()

        def placed(mount: Mount) -> Mount:
            if (entry := entries.get(original := mount.address)) is None:
                return mount
            is_whole = (
                is_running and self._objects.get(original) and original not in self._unconfirmed
            )
            route = Route(
                "relay", f"relayed from {original}", original, "whole" if is_whole else "torn"
            )
            return mount._replace(address=entry.target, first_address=original, route=route)

        return tuple(map(placed, mounts))

    def start(self, mounts: Sequence[Mount]) -> None:
        """Has the process ready. It would hang itself if it had anything on a volume."""
        needed = (sys.executable, os.__file__, __file__, self.client.folder)
        for mount in mounts:
            if any(is_beneath(os.path.abspath(path), mount.mountpoint) for path in needed):
                raise GuestinitError(f"Python or guestinit is installed on {mount.mountpoint}")
        with self._lock:
            if not self.client.answers():
                self._service(True)
                if not backoff.until(self.client.answers, _START_TIMEOUT):
                    raise GuestinitError("the service guestinit-relay did not start")

    def move(self, move: Move, mounts: Sequence[Mount]) -> None:
        first = move.mounts[0]
        original = first.first_address or first.address
        if move.address == original:
            self._release(original)
            confirm.await_io([move])
            return
        ports = _ports(move.mounts, move.address)
        with self._lock:
            source = routes.source_for(original)
            try:
                self.start(mounts)
                self._raise(original)
                self._unconfirmed.add(original)
                self.client.point(original, move.address, ports)
            except GuestinitError:
                if not first.is_relayed:
                    with suppress(GuestinitError):  # then `tidy` does
                        self._release(original)
                raise
        for port in {mount.port for mount in move.mounts} if source not in (None, original) else ():
            try:
                wake.wake(str(source), original, port)
            except OSError as error:
                log.warning("%s: its calls may wait for a minute: %s", first.mountpoint, error)
        confirm.await_io([move])
        self._unconfirmed.discard(original)

    def refresh(self, mount: Mount, mounts: Sequence[Mount]) -> None:
        """A server that has restarted may have its lock manager on another port."""
        with self._lock:
            group = [each for each in self.place(mounts) if each.group == mount.group]
            if group and group[0].address == mount.address:
                self.client.point(mount.first_address, mount.address, _ports(group, mount.address))

    @contextmanager
    def bypassing(self, address: str, may_interrupt: bool) -> Iterator[None]:
        """Lets this zone reach whoever really has the address. Relayed calls wait meanwhile."""
        if address not in self._objects:
            yield
            return
        if not may_interrupt:
            raise GuestinitError(f"this zone has taken {address} for a relay")
        with self._lock:
            ipadm.run(self._ipadm, "down-addr", "-t", _name(address))
            try:
                yield
            finally:
                self._listed_for = None
                ipadm.run(self._ipadm, "up-addr", "-t", _name(address))

    def tidy(self, mounts: Sequence[Mount]) -> None:
        """Releases what no mount uses. `mounts` are as the kernel has them."""
        with self._lock:
            entries, table = self._entries(mounts), self.client.table()
            used = entries.keys() & {mount.address for mount in mounts}
            for address in {*self._objects, *(table.relays if table else ())} - used:
                self._release(address)
            if not used and self.client.is_running():
                self._service(False)

    def leftovers(self) -> list[str]:
        table = self.client.table()
        return [
            f"The relay from {address} to {entry.target} stays, with its process and the address "
            f"{_name(address)}: files are open through it. Once its volumes are unmounted, run "
            f"`{self._ipadm} delete-addr {_name(address)}` and stop guestinit-relay, or reboot."
            for address, entry in (table.relays.items() if table else ())
            if routes.is_local(address)
        ]

    def _entries(self, mounts: Sequence[Mount]) -> dict[str, Entry]:
        """Runs ipadm only when there are signs of a relay, and they have changed."""
        with self._lock:
            table = self.client.table()
            addresses = {mount.address for mount in mounts if is_address(mount.address)}
            signs = {*filter(routes.is_local, addresses)}, {*(table.relays if table else ())}
            if signs != self._listed_for:
                try:
                    self._objects = self._list() if any(signs) or self._objects else {}
                except GuestinitError:  # a zone that mounts from itself need not have an ipadm
                    if table or self._objects:
                        raise
                self._listed_for = signs
            if self._objects and table is None:
                table = backoff.until(self.client.table, _REWRITE_TIMEOUT)
            relays = table.relays if table else {}
            return {address: relays[address] for address in relays.keys() & self._objects.keys()}

    def _list(self) -> dict[str, bool]:
        rows = ipadm.show("show-addr", "addrobj,state,addr", self._ipadm)
        ours = (row for row in rows if row[0].startswith(_PREFIX))
        return {text.partition("/")[0]: state != "down" for _, state, text in ours}

    def _raise(self, address: str) -> None:
        if address not in self._objects:
            placed = f"{address}/{128 if ':' in address else 32}"
            self._objects[address], self._listed_for = False, None  # it may fail half way
            ipadm.run(
                self._ipadm, "create-addr", "-t", "-T", "static", "-a", placed, _name(address)
            )
        elif not self._objects[address]:
            ipadm.run(self._ipadm, "up-addr", "-t", _name(address))
        self._objects[address] = True

    def _release(self, address: str) -> None:
        """The relay first, whose resets can reach the kernel only while the address is there."""
        with self._lock:
            self._listed_for = None
            self._unconfirmed.discard(address)
            if self.client.answers():
                self.client.point(address, "", ())
            if address in (objects := self._list()):
                ipadm.run(self._ipadm, "delete-addr", _name(address))
            self._objects = {other: is_up for other, is_up in objects.items() if other != address}


def _name(address: str) -> str:
    return f"{_PREFIX}{zlib.crc32(address.encode()):08x}"


def _ports(mounts: Sequence[Mount], target: str) -> set[int]:
    """Version 3's client finds the lock manager through the portmapper."""
    ports = {mount.port for mount in mounts}
    if any(mount.version == 3 and not mount.options.local_locks for mount in mounts):
        ports.add(PORTMAPPER_PORT)
        with suppress(GuestinitError):  # it may come later, and then `refresh` finds it
            ports.add(locks.lock_manager(target).port)
    return ports
