"""Moves mounts by rewriting their transports, and keeps the trail of doing so."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from guestinit import child
from guestinit.linux import sunrpc, trails
from guestinit.linux.trails import Trail, Trails
from guestinit.model import Mount
from guestinit.store import Store

_FILE = "moves.json"
_TIMEOUT = 20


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

    def move(self, members: Sequence[Mount], mounts: Sequence[Mount], address: str) -> None:
        with self._lock:
            owned = trails.owned(members, mounts, sunrpc.transports(self._switches), self._trails)
            # An earlier attempt may have rewritten them all, and left the old sockets standing.
            earlier = self._trails.get(members[0].first_address)
            former = {*owned.values(), *(earlier.addresses if earlier else ())} - {address}
            self._leave(members, Trail(frozenset(owned), frozenset({address, *former})))
        names = [name for name, at in owned.items() if at != address]
        ports = {mount.port for mount in members}
        work = partial(sunrpc.repoint, self._switches, names, address, former, ports)
        child.call(work, _TIMEOUT, f"repointing {members[0].group}")

    def confirm(self, members: Sequence[Mount], address: str) -> None:
        """Notes that I/O has got through at the new address."""
        with self._lock:
            if trail := self._trails.get(members[0].first_address):
                self._leave(members, replace(trail, addresses=frozenset({address}), ended=True))

    def save(self) -> None:
        """Writes the trails if the file differs, as it does once a moved mount has gone."""
        with self._lock:
            if self._trails != (self._store.read(_FILE, _decode) or {}):
                self._write()

    def _leave(self, members: Sequence[Mount], trail: Trail) -> None:
        self._trails = {**self._trails, **{mount.first_address: trail for mount in members}}
        self._write()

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
