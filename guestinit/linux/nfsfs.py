"""The NFS client's tables in /proc: its superblocks and locks."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from ipaddress import ip_address
from typing import NamedTuple

from guestinit.linux import mountinfo
from guestinit.model import NFS_PORT, Mount

_SUPERBLOCK = re.compile(
    r"^v([0-9]) +([0-9a-f]{32}|[0-9a-f]{8}) +([0-9a-f]+) +([0-9]+:[0-9]+) +([0-9a-f]+):([0-9a-f]+)",
    re.MULTILINE,
)
_LOCK = re.compile(r"(?:POSIX|FLOCK|OFDLCK) .* ([0-9a-f]+):([0-9a-f]+):[0-9]+ ")


class Superblock(NamedTuple):
    version: int
    first_address: str  # a move does not change it
    port: int
    fsid: tuple[int, int]


class Tables(NamedTuple):
    mounts: Sequence[Mount]  # at the addresses that the kernel believes in
    others: Mapping[str, str]
    superblocks: Mapping[str, Superblock]


@lru_cache(maxsize=1)  # they seldom change
def parse_tables(mount_table: bytes, volumes: str) -> Tables:
    lines, superblocks = mountinfo.parse(os.fsdecode(mount_table)), parse_volumes(volumes)
    others = {x.mountpoint: x.fstype for x in lines if x.fstype not in mountinfo.NFS_TYPES}
    return Tables(tuple(mounts(lines, superblocks)), others, superblocks)


def parse_volumes(text: str) -> dict[str, Superblock]:
    """`/proc/fs/nfsfs/volumes` by device. It has those of every mount namespace, and those that
    were unmounted lazily."""
    return {
        device: Superblock(
            int(version),
            str(ip_address(bytes.fromhex(address))),
            int(port, 16),
            (int(major, 16), int(minor, 16)),
        )
        for version, address, port, device, major, minor in _SUPERBLOCK.findall(text)
    }


def mounts(lines: Sequence[mountinfo.Line], superblocks: Mapping[str, Superblock]) -> list[Mount]:
    """The NFS mounts that we can see, then the superblocks that we cannot."""
    seen, top = [], {line.mountpoint: line for line in lines}
    for line in lines:
        if line.fstype in mountinfo.NFS_TYPES:
            host, export = mountinfo.split_source(line.source)
            # After a move only `addr` is new: the source keeps the old address.
            address = line.options.get("addr", host)
            fallback = Superblock(4 if line.fstype == "nfs4" else 3, address, NFS_PORT, (0, 0))
            block = superblocks.get(line.device, fallback)
            mount = _mount(line.device, block, address, line.mountpoint, export, line.mode)
            cover = top[line.mountpoint]
            seen.append(mount if cover is line else mount._replace(covered_by=cover.fstype))
    devices = {mount.device for mount in seen}
    now_at = {(mount.version, mount.first_address): mount.address for mount in seen}
    return seen + [
        _mount(device, block, now_at.get((block.version, block.first_address), block.first_address))
        for device, block in superblocks.items()
        if device not in devices
    ]


def _mount(
    device: str,
    block: Superblock,
    address: str,
    mountpoint: str = "",
    export: str = "",
    mode: str = "rw",
) -> Mount:
    port = block.port or NFS_PORT
    return Mount(
        mountpoint, export, address, device, mode, block.version, port, block.first_address
    )


def parse_locks(text: str) -> set[str]:
    """The devices on which `/proc/locks` shows a lock."""
    return {f"{int(major, 16)}:{int(minor, 16)}" for major, minor in _LOCK.findall(text)}
