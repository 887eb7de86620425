"""The NFS client's tables in /proc: its mounts and superblocks."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from guestinit.linux import mountinfo
from guestinit.model import NFS_PORT, Mount, MountTable
from guestinit.runtime.store import read_text

_SUPERBLOCK = re.compile(
    r"^v([0-9]) +([0-9a-f]{32}|[0-9a-f]{8}) +([0-9a-f]+) +([0-9]+:[0-9]+) +([0-9a-f]+):([0-9a-f]+)",
    re.MULTILINE,
)


class Superblock(NamedTuple):
    version: int
    first_address: str  # a move does not change it
    port: int
    fsid: tuple[int, int]


class Tables(NamedTuple):
    mounts: Sequence[Mount]  # at the addresses that the kernel believes in
    others: Mapping[str, str]
    superblocks: Mapping[str, Superblock]


def read_tables(root: Path) -> Tables:
    table = (root / "proc/self/mountinfo").read_bytes()
    return parse_tables(table, read_text(root / "proc/fs/nfsfs/volumes"))


@lru_cache(maxsize=1)  # they seldom change
def parse_tables(mount_table: bytes, volumes: str) -> Tables:
    """The NFS mounts that we can see, then the superblocks that we cannot."""
    superblocks = parse_volumes(volumes)
    seen, others, *_ = parse_mounts(mount_table, superblocks)
    devices = {mount.device for mount in seen}
    now_at = {(mount.version, mount.first_address): mount.address for mount in seen}
    hidden = (
        _placed(Mount("", "", "", device), block, now_at.get(block[:2], block.first_address))
        for device, block in superblocks.items()
        if device not in devices
    )
    return Tables((*seen, *hidden), others, superblocks)


def parse_mounts(mount_table: bytes, superblocks: Mapping[str, Superblock]) -> MountTable:
    def complete(line: mountinfo.Line, mount: Mount) -> Mount:
        # After a move only `addr` is new: the source keeps the old address.
        address = line.options.get("addr", mount.address)
        fallback = Superblock(4 if line.fstype == "nfs4" else 3, address, NFS_PORT, (0, 0))
        options = mount.options._replace(
            noresvport="noresvport" in line.options,
            local_locks=line.options.get("local_lock") == "all",
        )
        minor_version = int(line.options.get("vers", "").partition(".")[2] or 0)
        mount = mount._replace(minor_version=minor_version, options=options)
        return _placed(mount, superblocks.get(line.device, fallback), address)

    return mountinfo.table(mountinfo.parse(os.fsdecode(mount_table)), complete)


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


def client_name(root: Path, minor_version: int) -> bytes:
    """What the kernel calls itself to servers, from version 4.1."""
    places = "sys/fs/nfs/net/nfs_client/identifier", "sys/module/nfs/parameters/nfs4_unique_id"
    given = (read_text(root / place) for place in places)
    unique = next((f"{each}/" for each in given if each not in ("", "(null)")), "")
    return os.fsencode(f"Linux NFSv4.{minor_version} {unique}{os.uname().nodename}")


def _placed(mount: Mount, block: Superblock, address: str) -> Mount:
    version, first, port, _ = block
    return mount._replace(
        address=address, version=version, port=port or NFS_PORT, first_address=first
    )
