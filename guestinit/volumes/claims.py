"""Our notes of the mounts that we made, since the kernel keeps no owner for a mount."""

import threading
from collections.abc import Container
from typing import Any, Optional

from guestinit.config import Config
from guestinit.model import Machine, Mount
from guestinit.plan import Claim
from guestinit.runtime.store import Store

_CLAIMS = "mounts.json"


class Claims:
    """Which mounts we made in this boot, and whose services we stopped. Workers write here too."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._store = Store(config.run_dir, machine.boot, durable=False)
        self._lock = threading.Lock()
        self.by_path, self.stopped = self._read()

    def set(self, mountpoint: str, claim: Optional[Claim]) -> None:
        with self._lock:
            if self.by_path.get(mountpoint) != claim:
                others = {path: old for path, old in self.by_path.items() if path != mountpoint}
                self.by_path = {**others, mountpoint: claim} if claim else others
                self._write()

    def set_stopped(self, name: str, stopped: bool) -> None:
        with self._lock:
            self.stopped = self.stopped | {name} if stopped else self.stopped - {name}
            self._write()

    def confirm(self, name: str, mount: Mount) -> None:
        """Completes a claim that a kill cut short, and follows a volume's change of name."""
        claim = self.by_path.get(mount.mountpoint)
        if claim and claim.covers(mount):
            self.set(mount.mountpoint, claim._replace(name=name, device=mount.device))

    def keep_only(self, mountpoints: Container[str]) -> None:
        """Also writes the file again if it has been lost."""
        with self._lock:
            self.by_path = {path: c for path, c in self.by_path.items() if path in mountpoints}
            if self._read() != (self.by_path, self.stopped):
                self._write()

    def _read(self) -> tuple[dict[str, Claim], frozenset[str]]:
        return self._store.read(_CLAIMS, _decode_claims) or ({}, frozenset())

    def _write(self) -> None:
        fields = {"claims": self.by_path, "stopped": sorted(self.stopped)}
        self._store.write(_CLAIMS, fields, public=True)


def _decode_claims(document: Any) -> tuple[dict[str, Claim], frozenset[str]]:
    claims = {
        path: Claim(
            str(name),
            str(export),
            str(mode),
            _texts(options),
            _texts(hidden),
            device and str(device),
        )
        for path, (name, export, mode, options, hidden, device) in document["claims"].items()
    }
    return claims, frozenset(_texts(document["stopped"]))


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(map(str, values))
