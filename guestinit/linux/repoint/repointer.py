"""Moves mounts by rewriting their transports, and notes which it took."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from guestinit.linux.repoint import ownership, sunrpc
from guestinit.linux.repoint.ownership import Transfer, Transfers
from guestinit.model import Mount, Move
from guestinit.runtime import child
from guestinit.runtime.store import Store

_FILE = "moves.json"
_TIMEOUT = 20


class _Stored(NamedTuple):
    trails: Transfers  # the first release's word for them


class Repointer:
    def __init__(self, root: Path, store: Store) -> None:
        self._switches = root / sunrpc.SWITCHES
        self._store = store
        self._lock = threading.Lock()
        self._transfers: Transfers = (store.read(_FILE, _Stored) or _Stored({})).trails

    def is_supported(self) -> bool:
        return self._switches.is_dir()

    def group(self, mounts: Sequence[Mount]) -> list[Mount]:
        """Changes no note, since `mounts` may be from before another thread's move."""
        with self._lock:
            moved = self._transfers or any(
                m.address != m.first_address or not m.is_shown for m in mounts
            )
            transports = sunrpc.transports(self._switches) if moved else {}
            transfers = ownership.prune(self._transfers, mounts, transports)
        return ownership.group(mounts, transports, transfers)

    def prune(self, read: Callable[[], Sequence[Mount]]) -> None:
        """Forgets the transports that have gone, before the kernel uses their names again."""
        if before := self._transfers:
            kept = ownership.prune(before, read(), sunrpc.transports(self._switches))
            with self._lock:
                if self._transfers is before:  # or a move has just done it
                    self._transfers = kept

    def move(self, moves: Sequence[Move], mounts: Sequence[Mount]) -> None:
        """No two of the moves may share an address. `mounts` are all that there are."""
        targets: dict[str, str] = {}
        vacated: set[tuple[str, int]] = set()
        with self._lock:
            transports = sunrpc.transports(self._switches)
            self._transfers = ownership.prune(self._transfers, mounts, transports)
            for members, address, *_ in moves:
                owned = ownership.owned(members, mounts, transports, self._transfers)
                # An earlier attempt may have rewritten them all, and left the old sockets standing.
                earlier = self._transfers.get(members[0].first_address)
                former = {*owned.values(), *(earlier.addresses if earlier else ())} - {address}
                self._leave(members, Transfer(frozenset(owned), frozenset({address, *former})))
                targets |= {name: address for name, at in owned.items() if at != address}
                vacated |= {(old, mount.port) for old in former for mount in members}
        self.save()
        task = f"repointing to {moves[0].address}"
        child.call(task, _TIMEOUT, sunrpc.repoint, self._switches, targets, vacated)

    def confirm(self, moves: Sequence[Move]) -> None:
        """Notes that I/O has got through at the new addresses."""
        with self._lock:
            for members, address, *_ in moves:
                if transfer := self._transfers.get(members[0].first_address):
                    self._leave(
                        members, transfer._replace(addresses=frozenset({address}), ended=True)
                    )
        self.save()

    def save(self) -> None:
        with self._lock:
            self._store.write(_FILE, _Stored(self._transfers))

    def _leave(self, members: Sequence[Mount], transfer: Transfer) -> None:
        self._transfers = {
            **self._transfers,
            **{mount.first_address: transfer for mount in members},
        }
