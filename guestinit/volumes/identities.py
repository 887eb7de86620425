"""The hints that the kernel cannot give back. Losing them makes the agent more careful, no more."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import (
    PLATFORM_KEYS,
    Candidates,
    Coverage,
    Identity,
    Instance,
    Machine,
    Mount,
    Question,
    Receipt,
    Volume,
    Witness,
    former,
)
from guestinit.nfs.instance import has_signs
from guestinit.plan.actions import MOUNTING, Action
from guestinit.runtime.store import Store

_VOLUMES, _INSTANCES = "volumes.json", "instances.json"


class _File(NamedTuple):
    handle: bytes
    fileid: int
    changed: int = 0


class _Notes(NamedTuple):
    """An Identity, without what only the kernel knows."""

    version: int
    fsid: tuple[int, int]
    changed: int
    files: tuple[_File, ...]  # the root first

    def identity(self) -> Identity:
        root, *witnesses = (Witness(f.handle, f.fileid, changed=f.changed) for f in self.files)
        return Identity(self.version, self.fsid, root, self.changed, tuple(witnesses))


class _Known(NamedTuple):
    export: str
    notes: _Notes
    boot: str
    device: Optional[str]  # of the mount that it describes, once that has been seen
    receipts: tuple[Receipt, ...] = ()


class _Stored(NamedTuple):
    volumes: dict[str, _Known]
    platform: dict[str, str]  # the platform's address when we last took it into account
    directories: dict[str, bool]  # True if we made it


class _Running(NamedTuple):
    instances: dict[str, Instance]  # by `_place`
    covered: Optional[dict[str, Coverage]] = None  # by device


def _anywhere(mount: Mount) -> Mount:
    """What a move leaves as it is."""
    return Mount(mount.mountpoint, mount.export, "", mount.device)


def _place(holder: str, address: str) -> str:
    """An address that has proved itself for a device or, until it has one, a volume's name."""
    return f"{holder} {address}"


class Identities:
    """What outlasts a boot: each volume's identity, and the directories that we sealed."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._store = Store(config.state_dir, machine.identity)
        self._boot = machine.boot
        stored = self._store.read(_VOLUMES, _Stored) or _Stored({}, {}, {})
        self._known, self._platform, self.directories = stored
        self._run_store = Store(config.run_dir, machine.boot)
        running = self._run_store.read(_INSTANCES, _Running) or _Running({})
        self._instances, self._covered = running.instances, running.covered or {}
        self._others: dict[Mount, Identity] = {}  # of mounts that are none of our volumes

    def identity(self, question: Question) -> Optional[Identity]:
        """Any thread may ask."""
        if (mount := question.mount) is None:
            return self._noted(question)
        notes = self._noted(question) if question.name else self._others.get(_anywhere(mount))
        running = self._instances.get(_place(mount.device, mount.address))
        running = running or self._instances.get(_place(question.name, mount.address))
        return notes._replace(instance=running) if notes and running else notes

    def _noted(self, question: Question) -> Optional[Identity]:
        known, listed = self._known.get(question.name), question.listed_export or question.export
        if known is None or known.export != listed or not known.notes.files:
            return None
        # Somebody else may have mounted another volume there since.
        if question.mount and (
            known.boot != self._boot or known.device not in (None, question.mount.device)
        ):
            return None
        return known.notes.identity()._replace(receipts=known.receipts)

    def noted(self) -> frozenset[str]:
        """The volumes that we have seen since the boot, and those that they replaced."""
        seen = {name for name, known in self._known.items() if known.boot == self._boot}
        return frozenset(seen | self._known.keys() & map(former, seen))

    def learn(self, name: str, export: str, identity: Identity, mount: Optional[Mount]) -> None:
        files = (identity.root, *identity.witnesses)
        noted = tuple(_File(f.handle, f.fileid, f.changed) for f in files if f)
        notes = _Notes(identity.version, identity.fsid, identity.changed or 0, noted)
        before = self._known.get(name)
        receipts = before.receipts if before and before.notes.files[:1] == noted[:1] else ()
        device = mount.device if mount else None
        self._known[name] = _Known(export, notes, self._boot, device, receipts)

    def learn_new_mount(self, volume: Volume, address: str, identity: Identity) -> None:
        self.learn(volume.name, volume.export, identity, None)
        self._instances[_place(volume.name, address)] = identity.instance

    def hand_down(self, volumes: Sequence[Volume], mounts: Sequence[Mount]) -> None:
        """A mount that was detached may go by a new name, and needs its receipts as before."""
        detached = {mount.mountpoint: mount.device for mount in mounts if mount.is_detached}
        earlier = {(k.device, k.export): k for k in self._known.values() if k.boot == self._boot}
        for volume in (each for each in volumes if each.mountpoint in detached):
            key, own = (detached[volume.mountpoint], volume.export), self._known.get(volume.name)
            if key in earlier and not (own and (own.boot, own.device) == (self._boot, key[0])):
                self._known[volume.name] = earlier[key]

    def learn_instance(self, mount: Mount, address: str, instance: Instance) -> None:
        self._instances[_place(mount.device, address)] = instance

    def file(self, question: Question, notes: Identity) -> None:
        """Keeps the receipts that a mount's own server has just given."""
        assert question.mount
        self.learn_instance(question.mount, question.address, notes.instance)
        self._instances.pop(_place(question.name, question.address), None)
        if not question.name:
            self._others[_anywhere(question.mount)] = notes._replace(instance=Instance())
        elif (noted := self._noted(question)) and noted.root == notes.root:
            known, device = self._known[question.name], question.mount.device
            self._known[question.name] = known._replace(device=device, receipts=notes.receipts)

    def cover(self, device: str, coverage: Coverage) -> None:
        self._covered[device] = coverage

    def receipts_of(self, device: str) -> tuple[Coverage, list[Receipt]]:
        """Those of all its mounts, and how far they reach. Any thread may ask."""
        notes = [known.receipts for known in [*self._known.values()] if known.device == device]
        notes += [
            each.receipts for mount, each in [*self._others.items()] if mount.device == device
        ]
        receipts = [receipt for each in notes for receipt in each]
        is_any_stable = any(receipt.stable for receipt in receipts)
        return self._covered.get(device, Coverage()) if is_any_stable else Coverage(), receipts

    def has_signs(self, mount: Mount, address: str) -> bool:
        return has_signs(self._instances.get(_place(mount.device, address), Instance()))

    def unsettle(self, mount: Mount) -> None:
        """Keeps its receipts' files, and lets their times count for nothing."""

        def void(receipts: Sequence[Receipt]) -> tuple[Receipt, ...]:
            return tuple(each._replace(changed=0, stable=0, latest=0) for each in receipts)

        for name, known in self._known.items():
            if known.device == mount.device:
                self._known[name] = known._replace(receipts=void(known.receipts))
        if notes := self._others.get(_anywhere(mount)):
            self._others[_anywhere(mount)] = notes._replace(receipts=void(notes.receipts))

    def forget_receipts(self, name: str) -> None:
        if known := self._known.get(name):
            self._known[name] = known._replace(receipts=())

    def keep_mounted(self, mounts: Sequence[Mount]) -> None:
        there, holders = {*map(_anywhere, mounts)}, {*self._known, *(m.device for m in mounts)}
        self._others = {mount: notes for mount, notes in self._others.items() if mount in there}
        places = (place for place in self._instances if place.rpartition(" ")[0] in holders)
        self._instances = {place: self._instances[place] for place in places}
        self._covered = {device: c for device, c in self._covered.items() if device in holders}

    def expect(self, volume: Volume, action: Action) -> None:
        """Lets the notes count for the mount that is being made, should we be killed as it is."""
        if not isinstance(action, MOUNTING):
            return
        known = self._known.get(volume.name)
        if known and action.replaces:
            self._known[former(volume.name)] = known
        if action.kind == "mount":
            if action.finding.identity and action.finding.verdict.is_acceptable:
                self.learn_new_mount(volume, action.address, action.finding.identity)
        elif known and not (action.asked or action.renews):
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
        self._run_store.write(_INSTANCES, _Running(self._instances, self._covered), 0o600)
