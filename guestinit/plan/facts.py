"""The planner's view of one pass: the facts, indexed, and the questions raised so far."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Optional

from guestinit.config import is_paused
from guestinit.model import (
    PIN,
    PLATFORM_KEYS,
    RESCUED,
    Candidates,
    Finding,
    Mount,
    Question,
    Verdict,
    Volume,
    Wanted,
    ancestors,
    is_address,
    is_same_family,
    storage_vm,
)
from guestinit.plan.data import Alias, Claim, Observed

_OF_VERSION_3 = ("mounthost", "mountaddr", "mountvers", "mountproto")  # to mount.nfs


def export_question(volume: Volume, address: str, versions: tuple[int, ...]) -> Question:
    asked = volume.option("vers")
    if volume.obstacle():
        versions = ()
    elif asked or any(map(volume.option, _OF_VERSION_3)):
        versions = (int(asked[0]) if asked else 3,)
    mountd_port = int(volume.option("mountport") or 0)
    asked_of = address, volume.port, volume.name, volume.export, versions
    return Question(*asked_of, mountd_port=mountd_port, new_security=volume.security)


def filed_under(mounts: Sequence[Mount]) -> dict[str, list[Mount]]:
    """Moved mounts by their first address. The kernel would give a new mount of that address
    their client, and so send it to the wrong server."""
    found = defaultdict(list)
    for mount in mounts:
        if mount.first_address not in ("", mount.address):
            found[mount.first_address].append(mount)
    return dict(found)


def where(mount: Mount) -> str:
    return mount.mountpoint or "a mount that is detached or in another namespace"


class Facts:
    def __init__(self, wanted: Wanted, observed: Observed) -> None:
        self.wanted = wanted
        self.observed = observed
        self.questions: dict[Question, None] = {}
        mounts = observed.table.nfs
        self.mount_at = observed.table.on_top()
        self.volume_at = {volume.mountpoint: volume for volume in wanted.volumes}
        self.filed_under = filed_under(mounts)
        self.submounts = {mount for mount in self.mount_at.values() if self._is_submount(mount)}
        nested = (path for path, mount in self.mount_at.items() if mount not in self.submounts)
        self.mounted_beneath = {
            parent: path for path in (*observed.table.others, *nested) for parent in ancestors(path)
        }
        # One mount stands for each file system in a group, a volume's own for choice.
        self.groups: dict[str, dict[str, Mount]] = defaultdict(dict)
        for mount in sorted(
            mounts, key=lambda mount: (not self.volume_of(mount), len(mount.export))
        ):
            self.groups[mount.group].setdefault(mount.device, mount)
        self.invalid = {entry.name for entry in wanted.invalid}
        self.invalid_paths = {entry.mountpoint for entry in wanted.invalid}
        self._listed: dict[tuple[str, str], list[Volume]] = {}  # once for a group, however large

    def volume_of(self, mount: Mount) -> Optional[Volume]:
        volume = self.volume_at.get(mount.mountpoint)
        is_its = volume and (volume.export == mount.export or self.alias_of(volume, mount))
        return volume if is_its else None

    def alias_of(self, volume: Volume, mount: Mount) -> Optional[Alias]:
        alias = self.observed.notes.aliases.get(mount.mountpoint)
        return alias if alias and alias[:2] == (volume.export, mount.device) else None

    def trunked_with(self, volume: Volume, mount: Mount) -> list[Mount]:
        """The mounts for whose sake the kernel has put this one at another of its server's
        addresses than the listed one, as it would again."""
        alias = self.alias_of(volume, mount)
        if not (alias and alias.trunked_from and self.lists(volume, alias.trunked_from)):
            return []
        client = mount.first_address, mount.version, mount.minor_version
        others = (m for m in self.observed.table.nfs if m.mountpoint != mount.mountpoint)
        return [m for m in others if (m.first_address, m.version, m.minor_version) == client]

    def is_content(self, volume: Volume, mount: Mount) -> bool:
        """Whether it is trunked with a mount that is where it should be, so that nothing moves."""
        owners = map(self.volume_of, self.trunked_with(volume, mount))
        is_there = any(not owner or self.lists(owner, mount.address) for owner in owners)
        return is_there and mount.address not in self.observed.leaving

    def is_enough(self, mount: Mount, finding: Finding, is_same_server: bool) -> bool:
        """Whether a mount may go along. Of one that we cannot see, there is no evidence but its
        open files, so it goes without any only to another address of its running server."""
        is_excused = is_same_server and (not mount.is_shown or mount in self.submounts)
        return finding.verdict.is_acceptable if is_excused else finding.verdict is Verdict.SAME

    def is_replaced(self, mount: Mount) -> bool:
        """Whether only dead files keep it, so that it has nothing to lose."""
        return not mount.is_shown and mount.device in self.observed.notes.replaced

    def rival_at(self, address: str, replacing: Optional[Mount]) -> Optional[Mount]:
        """A moved mount after which the kernel would send a new mount of that address."""
        filed = self.filed_under.get(address, ())
        return next((m for m in filed if not replacing or m.device != replacing.device), None)

    def claim_on(self, mount: Mount) -> Optional[Claim]:
        claim = self.observed.notes.claims.get(mount.mountpoint)
        return claim if claim and claim.covers(mount) else None

    def candidates(self, volume: Volume) -> Candidates:
        return self.observed.candidates.get(volume.name, Candidates(pending=True))

    def lists(self, volume: Volume, address: str) -> bool:
        """Whether a source that is kept up to date names this address."""
        return any(c.live and c.address == address for c in self.candidates(volume).found)

    def is_withdrawn(self, volume: Volume, address: str) -> bool:
        """Whether the sources that are kept up to date name other addresses, and not this one."""
        return any(c.live for c in self.candidates(volume).found) and not self.lists(
            volume, address
        )

    def accepts_new_handles(self, volume: Volume, address: str) -> bool:
        """Whether an export that refuses our handles there is our volume all the same."""
        found = self.candidates(volume).found
        may_replace = self.observed.means.can_heal and volume.origin != RESCUED
        if volume.is_followed and not may_replace:
            return False
        if any(c.needs_proof and c.address == address for c in found):
            return False
        if storage_vm(volume.export):
            return volume.on_stale != "report"
        # An answer that was only kept through an outage names nothing.
        named = [c for c in found if c.live] or [c for c in found if c.source in PLATFORM_KEYS]
        return volume.on_stale == "remount" and any(c.address == address for c in named)

    def is_paused(self, name: str) -> bool:
        return is_paused(name, self.observed.paused)

    def anchors(self, volume: Volume, mount: Mount) -> list[Volume]:
        """The volumes on the same transports that want them here, and would pull them back."""
        is_shared = mount.group or self.observed.means.relaying == "always"
        listed = self._listed_at(mount.group, mount.address) if is_shared else []
        return [anchor for anchor in listed if anchor.origin == PIN or volume.origin != PIN]

    def sharing(self, mount: Mount) -> list[Mount]:
        """This mount, and then those that would move with it, or be relayed with it."""
        others = {**self.groups[mount.group]}
        if others.get(mount.device) == mount:
            del others[mount.device]
        at_its_address = (m for m in others.values() if m.address == mount.address)
        return [mount, *(others.values() if mount.group else at_its_address)]

    def may_relay(self, mount: Mount, address: str, answering: bool) -> bool:
        if mount.group or not is_address(mount.address) or address in self.filed_under:
            return False
        relaying = self.observed.means.relaying
        is_wanted = relaying == "always" or (relaying == "in need" and not answering)
        return is_wanted and is_same_family(address, mount.address)

    def finding_on(self, mount: Mount, address: str) -> Optional[Finding]:
        return self.observed.findings.get(self.about(mount, address))

    def ask_about_mount(self, mount: Mount, address: str) -> Optional[Finding]:
        return self.ask(self.about(mount, address))

    def ask_about_export(self, volume: Volume, address: str) -> Optional[Finding]:
        return self.ask(export_question(volume, address, self.observed.means.versions))

    def ask(self, question: Question) -> Optional[Finding]:
        self.questions[question] = None
        return self.observed.findings.get(question)

    def about(self, mount: Mount, address: str) -> Question:
        volume = self.volume_of(mount)
        name, listed = (volume.name, volume.export) if volume else ("", "")
        asked = address, mount.port, name, mount.export, (mount.version,), mount
        is_followed = bool(volume and volume.is_followed)
        rescue = self.observed.rescues.get(mount.address) if address != mount.address else None
        return Question(*asked, 0, "" if listed == mount.export else listed, is_followed, rescue)

    def _is_submount(self, mount: Mount) -> bool:
        """The kernel mounts a server's further file systems, and unmounts them with the first."""
        volume = self.volume_at.get(mount.mountpoint)
        parent = next(filter(None, map(self.mount_at.get, ancestors(mount.mountpoint))), None)
        if not parent or self.claim_on(mount) or (volume and not volume.is_followed):
            return False
        path = parent.export.rstrip("/") + mount.mountpoint[len(parent.mountpoint) :]
        return (mount.address, mount.export) == (parent.address, path)

    def _listed_at(self, group: str, address: str) -> list[Volume]:
        if (group, address) not in self._listed:
            mounts = (m for m in self.groups[group].values() if group or m.address == address)
            living = (m for m in mounts if not ((f := self.finding_on(m, address)) and f.is_dead))
            volumes = (v for v in map(self.volume_of, living) if v and not v.is_nameless)
            is_leaving = address in self.observed.leaving
            listed = [] if is_leaving else [v for v in volumes if self.lists(v, address)]
            self._listed[group, address] = listed
        return self._listed[group, address]
