"""The mounts that others have made, as volumes to follow."""

import re
import zlib
from collections.abc import Container, Iterator, Mapping
from fnmatch import fnmatchcase

from guestinit.config import Config, FollowSettings, is_paused
from guestinit.model import (
    FOLLOWED,
    RESCUED,
    Mount,
    MountTable,
    Volume,
    Wanted,
    ancestors,
    is_address,
    storage_vm,
)
from guestinit.plan.data import Claim
from guestinit.plan.forward import name_for

_LONGEST_NAME = 200


def unlisted(wanted: Wanted, table: MountTable, claims: Mapping[str, Claim]) -> list[Mount]:
    """Those on top of their mountpoints that are not a volume, nor another view of one."""
    listed = {each.mountpoint for each in wanted.entries}
    listed |= claims.keys()
    taken = {mount.device for mount in table.nfs if mount.mountpoint in listed}
    return [mount for mount in table.on_top().values() if mount.device not in taken]


def followed(
    config: Config, wanted: Wanted, table: MountTable, claims: Mapping[str, Claim]
) -> Iterator[Volume]:
    """One that is detached comes after any that has taken its place, and so its name."""
    taken = {each.name for each in wanted.entries}
    entries = {(volume.mountpoint, volume.export): volume for volume in wanted.volumes}
    for mount in sorted(unlisted(wanted, table, claims), key=lambda mount: mount.is_detached):
        name, path = _volume_name(mount, taken), mount.mountpoint
        if entry := entries.get((mount.last_mountpoint, mount.export)):  # it was that volume's
            if is_paused(entry.name, config.paused):
                continue
            volume = entry._replace(name=name, mountpoint=path, listed_origin=FOLLOWED)
        elif host := _host_to_follow(mount, config, table):
            volume = Volume(name, host, mount.export, path, mount.mode, (), FOLLOWED)
            volume = volume._replace(on_stale=config.on_stale).pinned(config.pins.get(name))
        else:
            continue
        taken.add(name)
        yield volume._replace(on_stale="report") if mount.is_detached else volume


def _host_to_follow(mount: Mount, config: Config, table: MountTable) -> str:
    """One is taken without a name to be healed where it is, or if none could protect it, so that
    the status says why."""
    settings = config.follow
    host = name_for(mount, settings.forward)
    if settings.enabled and not host:
        is_healed = config.on_stale == "remount" if config.on_stale else storage_vm(mount.export)
        is_taken = mount.options.obstacle or (is_healed and mount.group)
        host = name_behind(mount, settings, table) or (mount.address if is_taken else "")
    return "" if is_excluded(mount, settings) else host


def with_rescued(
    wanted: Wanted, table: MountTable, claims: Mapping[str, Claim], devices: Container[str]
) -> Wanted:
    """With the mounts of these devices as followed volumes, which nothing ever unmounts. Each
    keeps any name that it has, and so its notes."""
    volumes = {volume.mountpoint: volume for volume in wanted.volumes}
    taken = {each.name for each in wanted.entries}
    for path, mount in table.on_top().items():
        if mount.group and mount.device in devices:
            name = claims[path].name if path in claims else _volume_name(mount, taken)
            plain = Volume(name, made_with(mount), mount.export, path, mount.mode)
            volume = volumes.get(path, plain)
            volumes[path] = volume._replace(origin=RESCUED, listed_origin=FOLLOWED)
    return wanted._replace(volumes=tuple(volumes.values()))


def made_with(mount: Mount) -> str:
    """Docker leaves the host out of the source, and gives only `addr`."""
    return mount.host or mount.first_address or mount.address


def name_behind(mount: Mount, settings: FollowSettings, table: MountTable) -> str:
    """An engine's record beats the source, whose host the kernel ignores."""
    host = made_with(mount)
    in_source = "" if is_address(host) else host
    return settings.names.get(host) or table.names.get(mount.device, in_source)


def is_excluded(mount: Mount, settings: FollowSettings) -> bool:
    places = (path := _owners_path(mount), *ancestors(path))
    return any(fnmatchcase(place, pattern) for pattern in settings.exclude for place in places)


def _owners_path(mount: Mount) -> str:
    path = mount.last_mountpoint
    return path.partition("/root")[2] or "/" if mount.namespace else path


def _volume_name(mount: Mount, taken: Container[str]) -> str:
    """`/mnt/data` is `mnt-data`. A checksum is added where two paths could share a name."""
    path = (mount.namespace and f"/ns{mount.namespace}") + _owners_path(mount)
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", path).strip("-")[-_LONGEST_NAME:].lstrip("-")
    if name and name.replace("-", "/") == path[1:] and name not in taken:
        return name
    longer = f"{name or 'root'}-{zlib.crc32(path.encode(errors='surrogateescape')):08x}"
    return f"{longer}-{mount.device.partition(':')[2]}" if longer in taken else longer
