"""Our notes of the mounts that we made, since the kernel keeps no owner for a mount."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine, Mount
from guestinit.plan.data import Alias, Claim
from guestinit.runtime.store import Store

_CLAIMS = "mounts.json"


class _Stored(NamedTuple):
    claims: dict[str, Claim]
    stopped: frozenset[str]
    aliases: Mapping[str, Alias] = {}
    replaced: frozenset[str] = frozenset()  # devices that only their dead files keep


class Claims:
    """Which mounts we made in this boot, and whose services we stopped. Workers write here too."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._store = Store(config.run_dir, machine.boot)
        self._lock = threading.Lock()
        stored = self._store.read(_CLAIMS, _Stored) or _Stored({}, frozenset())
        self.by_path, self.stopped, self.aliases, self.replaced = stored

    def set(self, mountpoint: str, claim: Optional[Claim]) -> None:
        with self._lock:
            if self.by_path.get(mountpoint) != claim:
                others = {path: old for path, old in self.by_path.items() if path != mountpoint}
                self._write({**others, mountpoint: claim} if claim else others, self.stopped)

    def set_alias(self, mountpoint: str, alias: Optional[Alias]) -> None:
        with self._lock:
            if self.aliases.get(mountpoint) != alias:
                others = {path: old for path, old in self.aliases.items() if path != mountpoint}
                self.aliases = {**others, mountpoint: alias} if alias else others
                self._write(self.by_path, self.stopped)

    def set_stopped(self, name: str, stopped: bool) -> None:
        with self._lock:
            self._write(self.by_path, self.stopped | {name} if stopped else self.stopped - {name})

    def set_replaced(self, device: str) -> None:
        with self._lock:
            self.replaced |= {device}
            self._write(self.by_path, self.stopped)

    def confirm(self, name: str, mount: Mount) -> None:
        """Completes a claim that a kill cut short, and follows a volume's change of name."""
        claim = self.by_path.get(mount.mountpoint)
        if claim and claim.covers(mount):
            self.set(mount.mountpoint, claim._replace(name=name, device=mount.device))

    def keep_only(self, mounts: Sequence[Mount], running: Iterable[str]) -> None:
        """Also writes the file again if it has been lost."""
        mountpoints = {*running, *(mount.mountpoint for mount in mounts)}
        with self._lock:
            self.replaced &= {mount.device for mount in mounts}
            self.aliases = {p: alias for p, alias in self.aliases.items() if p in mountpoints}
            self._write({p: c for p, c in self.by_path.items() if p in mountpoints}, self.stopped)

    def _write(self, claims: dict[str, Claim], stopped: frozenset[str]) -> None:
        self.by_path, self.stopped = claims, stopped
        self._store.write(_CLAIMS, _Stored(claims, stopped, self.aliases, self.replaced))
