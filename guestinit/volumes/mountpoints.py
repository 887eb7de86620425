"""The directories that volumes are mounted on."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from guestinit.brands.base import Brand
from guestinit.errors import GuestinitError
from guestinit.inputs import paths
from guestinit.inputs.text import InputError
from guestinit.model import InvalidVolume, MountTable, Problem, Volume, Wanted
from guestinit.runtime import child, folders

_TIMEOUT = 5


class Prepared(NamedTuple):
    made: bool
    files: tuple[str, ...]  # some of what was there already


def resolve(wanted: Wanted, table: MountTable, displaced: Collection[str] = ()) -> Wanted:
    """Follows symlinks in mountpoints, and judges each by where it really is."""
    remote = _remote(table)
    volumes: dict[str, Volume] = {}
    invalid = []
    for volume in wanted.volumes:
        path, links = folders.follow(volume.mountpoint, remote)
        doubtful = next((link for link in links if not folders.is_roots(link)), None)
        try:
            if path in volumes:
                raise InputError(f"{volumes[path].name} is already mounted on {path}")
            if doubtful:
                raise InputError(f"a user other than root could have made {doubtful}")
            if links:
                paths.mountpoint(path, trusted=volume.name in wanted.placed_by_root)
            volumes[path] = volume._replace(mountpoint=path)
        except InputError as fault:
            reason = f"{volume.mountpoint} leads to {path} by a symlink: {fault}"
            place = volume.mountpoint if doubtful else path
            invalid.append(InvalidVolume(volume.name, place, volume.origin, reason))
    wanted = wanted._replace(
        volumes=tuple(volumes.values()),
        invalid=(*wanted.invalid, *invalid),
        problems=(*wanted.problems, *(Problem(entry.name, entry.reason) for entry in invalid)),
    )
    return wanted._replace(problems=(*wanted.problems, *_abandoned(displaced, wanted, table)))


def _abandoned(displaced: Collection[str], wanted: Wanted, table: MountTable) -> list[Problem]:
    """The mountpoints that we took from the platform, and on which nothing is or will be."""
    if not wanted.complete:
        return []  # which the status already says
    covered = {each.mountpoint for each in wanted.entries} | table.on_top().keys()
    return [
        Problem(
            f"vfstab {path}",
            "guestinit turned the platform's line off, and no volume is listed there now; list it "
            "again, or in /etc/vfstab turn the line back on or delete the note above it",
        )
        for path in sorted(displaced)
        if folders.follow(path, _remote(table))[0] not in covered
    ]


def real_path(path: str, table: MountTable) -> str:
    return folders.follow(path, _remote(table))[0]


def _remote(table: MountTable) -> set[str]:
    others = {path for path, kind in table.others.items() if kind.startswith(folders.MAY_BLOCK)}
    return others | {mount.mountpoint for mount in table.nfs}


def prepare(brand: Brand, path: str) -> Prepared:
    """Makes the directory, and seals it, so that nothing lands there while the volume is absent."""
    try:
        try:
            prepared = child.call(f"preparing {path}", _TIMEOUT, _make, path)
        except PermissionError:
            raise GuestinitError(
                f"cannot create {path}: its parent is sealed, or on a volume that refuses root"
            ) from None
        if not paths.is_system(path):  # which the system may need, with the volume or without
            brand.seal(path, True)
    except OSError as error:
        raise GuestinitError(f"cannot use {path} as a mountpoint: {error.strerror}") from error
    return prepared


def release(brand: Brand, path: str, made: bool) -> None:
    """Removes at most an empty directory that we made."""
    with suppress(OSError):
        brand.seal(path, False)
        if made:
            child.call(f"removing {path}", _TIMEOUT, _remove, path)


def _make(path: str) -> Prepared:
    # A link on a volume, or one made since the plan, could lead anywhere.
    if (real := os.path.realpath(path)) != path:
        raise GuestinitError(f"{path} leads to {real} by a symlink that cannot be trusted")
    made = not os.path.isdir(path)
    os.umask(0o022)
    with folders.opened(path, make=True) as folder, os.scandir(folder) as entries:
        return Prepared(made, tuple(entry.name for _, entry in zip(range(3), entries)))


def _remove(path: str) -> None:
    parent, name = os.path.split(path)
    with folders.opened(parent, to_read=False) as folder:
        os.rmdir(name, dir_fd=folder)
