"""Moves mounts by rewriting their transports, and keeps the trail of doing so."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from guestinit import child
from guestinit.linux import sunrpc, trails
from guestinit.linux.trails import Trail, Trails
from guestinit.model import Mount
from guestinit.store import Store

_FILE = "moves.json"
_TIMEOUT = 20


class Move(NamedTuple):
    mounts: Sequence[Mount]  # one group
    address: str
    planned: bool = False


class Repointer:
    def __init__(self, root: Path, store: Store) -> None:
        self._switches = root / sunrpc.SWITCHES
        self._store = store
        self._lock = threading.Lock()
        self._trails: Trails = store.read(_FILE, _decode) or {}

    def is_supported(self) -> bool:
        return self._switches.is_dir()

    def group(self, mounts: Sequence[Mount]) -> list[Mount]:
        with self._lock:
            moved = self._trails or any(
                m.address != m.first_address or not m.mountpoint for m in mounts
            )
            transports = sunrpc.transports(self._switches) if moved else {}
            self._trails = trails.prune(self._trails, mounts, transports)
            return trails.group(mounts, transports, self._trails)

    def move(self, moves: Sequence[Move], mounts: Sequence[Mount]) -> None:
        """No two of the moves may share an address. `mounts` are all that there are."""
        targets: dict[str, str] = {}
        vacated: set[tuple[str, int]] = set()
        working: set[str] = set()
        with self._lock:
            transports = sunrpc.transports(self._switches)
            for members, address, planned in moves:
                owned = trails.owned(members, mounts, transports, self._trails)
                # An earlier attempt may have rewritten them all, and left the old sockets standing.
                earlier = self._trails.get(members[0].first_address)
                former = {*owned.values(), *(earlier.addresses if earlier else ())} - {address}
                self._leave(members, Trail(frozenset(owned), frozenset({address, *former})))
                targets |= {name: address for name, at in owned.items() if at != address}
                vacated |= {(old, mount.port) for old in former for mount in members}
                working.update(owned if planned else ())
            self._write()
        work = partial(sunrpc.repoint, self._switches, targets, vacated, working)
        child.call(work, _TIMEOUT, f"repointing {moves[0].mounts[0].group}")

    def confirm(self, moves: Sequence[Move]) -> None:
        """Notes that I/O has got through at the new addresses."""
        with self._lock:
            for members, address, _ in moves:
                if trail := self._trails.get(members[0].first_address):
                    self._leave(members, trail._replace(addresses=frozenset({address}), ended=True))
            self._write()

    def save(self) -> None:
        """Writes the trails if the file differs, as it does once a moved mount has gone."""
        with self._lock:
            if self._trails != (self._store.read(_FILE, _decode) or {}):
                self._write()

    def _leave(self, members: Sequence[Mount], trail: Trail) -> None:
        self._trails = {**self._trails, **{mount.first_address: trail for mount in members}}

    def _write(self) -> None:
        encoded = {
            first: [sorted(trail.transports), sorted(trail.addresses), trail.ended]
            for first, trail in self._trails.items()
        }
        self._store.write(_FILE, {"trails": encoded}, public=True)


def _decode(document: Any) -> Trails:
    return {
        first: Trail(frozenset(transports), frozenset(addresses), bool(ended))
        for first, (transports, addresses, ended) in document["trails"].items()
    }
