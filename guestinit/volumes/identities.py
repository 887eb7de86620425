"""The hints that the kernel cannot give back. Losing them makes the agent more careful, no more."""

from collections.abc import Collection
from typing import Any, NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import (
    PLATFORM_KEYS,
    Candidates,
    Identity,
    Machine,
    Mount,
    Question,
    Volume,
    Witness,
)
from guestinit.plan import Action
from guestinit.runtime.store import Store

_VOLUMES = "volumes.json"


class _Known(NamedTuple):
    export: str
    identity: Identity
    boot: str
    device: Optional[str]  # of the mount that it describes, once that has been seen


class Identities:
    """What outlasts a boot: each volume's identity, and the directories that we sealed."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._store = Store(config.state_dir, machine.identity, durable=False)
        self._boot = machine.boot
        self._known: dict[str, _Known]
        self._platform: dict[str, str]  # the platform's address when we last took it into account
        self.directories: dict[str, bool]  # True if we made it
        stored = self._store.read(_VOLUMES, _decode_volumes)
        self._known, self._platform, self.directories = stored or ({}, {}, {})
        self._saved = self._snapshot()

    def identity(self, question: Question) -> Optional[Identity]:
        known = self._known.get(question.name)
        if known is None or known.export != question.export:
            return None
        # Somebody else may have mounted another volume there since.
        if question.mount and (
            known.boot != self._boot or known.device not in (None, question.mount.device)
        ):
            return None
        return known.identity

    def learn(self, name: str, export: str, identity: Identity, mount: Optional[Mount]) -> None:
        self._known[name] = _Known(export, identity, self._boot, mount.device if mount else None)

    def expect(self, volume: Volume, action: Action) -> None:
        """Lets the notes count for the mount that is being made, should we be killed as it is."""
        known = self._known.get(volume.name)
        if action.finding and action.finding.identity and action.finding.verdict.is_acceptable:
            self.learn(volume.name, volume.export, action.finding.identity, None)
        elif known and action.kind == "remount" and not (action.asked or action.renews):
            self._known[volume.name] = known._replace(device=None)

    def freshen(self, volume: Volume, candidates: Candidates) -> Candidates:
        """A platform address that has changed was put there on purpose, so it is live."""
        if volume.origin not in PLATFORM_KEYS:
            return candidates
        if self._platform.setdefault(volume.name, volume.host) == volume.host:
            return candidates
        found = (c._replace(live=c.live or c.address == volume.host) for c in candidates.found)
        return candidates._replace(found=tuple(found))

    def settle(self, volume: Volume, mount: Mount) -> None:
        """Once the mount has been at the platform's address, that address is old news."""
        if volume.origin in PLATFORM_KEYS and mount.address == volume.host:
            self._platform[volume.name] = volume.host

    def keep_only(self, names: Collection[str]) -> None:
        self._known = {name: known for name, known in self._known.items() if name in names}
        self._platform = {name: host for name, host in self._platform.items() if name in names}

    def save(self) -> None:
        if self._saved != (snapshot := self._snapshot()):
            volumes = {
                name: [known.export, _encode_identity(known.identity), known.boot, known.device]
                for name, known in self._known.items()
            }
            fields = {
                "volumes": volumes,
                "platform": self._platform,
                "directories": self.directories,
            }
            if self._store.write(_VOLUMES, fields):
                self._saved = snapshot

    def _snapshot(self) -> object:
        return dict(self._known), dict(self._platform), dict(self.directories)


def _decode_volumes(document: Any) -> tuple[dict[str, _Known], dict[str, str], dict[str, bool]]:
    known = {
        name: _Known(str(export), _decode_identity(identity), str(boot), device and str(device))
        for name, (export, identity, boot, device) in document["volumes"].items()
    }
    platform = {name: str(host) for name, host in document["platform"].items()}
    return known, platform, {path: made is True for path, made in document["directories"].items()}


def _encode_identity(identity: Identity) -> list[object]:
    files = [[f.handle.hex(), f.fileid] for f in (identity.root, *identity.witnesses) if f]
    return [identity.version, identity.fsid, identity.changed, files]


def _decode_identity(encoded: Any) -> Identity:
    version, (major, minor), changed, files = encoded
    root, *witnesses = (Witness(bytes.fromhex(handle), int(fileid)) for handle, fileid in files)
    return Identity(int(version), (int(major), int(minor)), root, int(changed), tuple(witnesses))
