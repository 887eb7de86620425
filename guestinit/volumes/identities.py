"""The hints that the kernel cannot give back. Losing them makes the agent more careful, no more."""

from collections.abc import Collection
from typing import NamedTuple, Optional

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
    former,
)
from guestinit.plan import Action
from guestinit.runtime.store import Store

_VOLUMES = "volumes.json"


class _File(NamedTuple):
    handle: bytes
    fileid: int


class _Notes(NamedTuple):
    """An Identity, without what only the kernel knows."""

    version: int
    fsid: tuple[int, int]
    changed: int
    files: tuple[_File, ...]  # the root first

    def identity(self) -> Identity:
        root, *witnesses = (Witness(*file) for file in self.files)
        return Identity(self.version, self.fsid, root, self.changed, tuple(witnesses))


class _Known(NamedTuple):
    export: str
    notes: _Notes
    boot: str
    device: Optional[str]  # of the mount that it describes, once that has been seen


class _Stored(NamedTuple):
    volumes: dict[str, _Known]
    platform: dict[str, str]  # the platform's address when we last took it into account
    directories: dict[str, bool]  # True if we made it


class Identities:
    """What outlasts a boot: each volume's identity, and the directories that we sealed."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._store = Store(config.state_dir, machine.identity)
        self._boot = machine.boot
        stored = self._store.read(_VOLUMES, _Stored) or _Stored({}, {}, {})
        self._known, self._platform, self.directories = stored

    def identity(self, question: Question) -> Optional[Identity]:
        known, listed = self._known.get(question.name), question.listed_export or question.export
        if known is None or known.export != listed or not known.notes.files:
            return None
        # Somebody else may have mounted another volume there since.
        if question.mount and (
            known.boot != self._boot or known.device not in (None, question.mount.device)
        ):
            return None
        return known.notes.identity()

    def noted(self) -> frozenset[str]:
        """The volumes that we have seen since the boot, and those that they replaced."""
        seen = {name for name, known in self._known.items() if known.boot == self._boot}
        return frozenset(seen | self._known.keys() & map(former, seen))

    def learn(self, name: str, export: str, identity: Identity, mount: Optional[Mount]) -> None:
        files = tuple(_File(f.handle, f.fileid) for f in (identity.root, *identity.witnesses) if f)
        notes = _Notes(identity.version, identity.fsid, identity.changed or 0, files)
        self._known[name] = _Known(export, notes, self._boot, mount.device if mount else None)

    def expect(self, volume: Volume, action: Action) -> None:
        """Lets the notes count for the mount that is being made, should we be killed as it is."""
        known = self._known.get(volume.name)
        if known and action.replaces:
            self._known[former(volume.name)] = known
        if action.finding and action.finding.identity and action.finding.verdict.is_acceptable:
            self.learn(volume.name, volume.export, action.finding.identity, None)
        elif known and action.kind == "remount" and not (action.asked or action.renews):
            self._known[volume.name] = known._replace(device=None)

    def forget_former(self, name: str) -> None:
        self._known.pop(former(name), None)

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
        kept = {*names, *map(former, names)}
        self._known = {name: known for name, known in self._known.items() if name in kept}
        self._platform = {name: host for name, host in self._platform.items() if name in names}

    def save(self) -> None:
        self._store.write(_VOLUMES, _Stored(self._known, self._platform, self.directories), 0o600)
