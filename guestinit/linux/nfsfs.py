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
_DEVICE = re.compile(rb"^[0-9]+ [0-9]+ ([0-9]+:[0-9]+) ", re.MULTILINE)
_FOREIGN = "it was made in another network namespace"


class Superblock(NamedTuple):
    version: int
    first_address: str  # a move does not change it
    port: int
    fsid: tuple[int, int]


class Tables(NamedTuple):
    mounts: Sequence[Mount]  # at the addresses that the kernel believes in
    others: Mapping[str, str]
    superblocks: Mapping[str, Superblock]
    devices: frozenset[str] = frozenset()  # of all the file systems in our mount table


def read_tables(root: Path) -> Tables:
    table, listing = (root / "proc/self/mountinfo").read_bytes(), root / "proc/fs/nfsfs/volumes"
    tables = parse_tables(table, volumes := read_text(listing))
    if all(mount.is_of_our_network for mount in tables.mounts):
        return tables
    # A long list can skip a line if it changes as it is read, and no redirect must be lost to that.
    return parse_tables(table, f"{volumes}\n{read_text(listing)}")


@lru_cache(maxsize=2)  # they seldom change
def parse_tables(mount_table: bytes, volumes: str) -> Tables:
    """The NFS mounts that we can see, then the superblocks that we cannot."""
    superblocks = parse_volumes(volumes)
    seen, others, *_ = parse_mounts(mount_table, superblocks)
    devices = frozenset(map(os.fsdecode, _DEVICE.findall(mount_table)))
    now_at = {(mount.version, mount.first_address): mount.address for mount in seen}
    hidden = (
        _placed(Mount("", "", "", device), block, now_at.get(block[:2], block.first_address))
        for device, block in superblocks.items()
        if device not in devices
    )
    return Tables((*seen, *hidden), others, superblocks, devices)


def parse_mounts(mount_table: bytes, superblocks: Mapping[str, Superblock]) -> MountTable:
    """One with no superblock among our network namespace's has its client in another, out of reach
    of our firewall and sysfs. It gets no first address."""

    def complete(line: mountinfo.Line, mount: Mount) -> Mount:
        # After a move only `addr` is new: the source keeps the old address.
        address = line.options.get("addr", mount.address)
        foreign = Superblock(4 if line.fstype == "nfs4" else 3, "", NFS_PORT, (0, 0))
        options = mount.options._replace(
            noresvport="noresvport" in line.options,
            local_locks=line.options.get("local_lock") == "all",
            obstacle=mount.options.obstacle if line.device in superblocks else _FOREIGN,
            mountd_port=int(line.options.get("mountport") or 0),
        )
        minor_version = int(line.options.get("vers", "").partition(".")[2] or 0)
        mount = mount._replace(minor_version=minor_version, options=options)
        return _placed(mount, superblocks.get(line.device, foreign), address)

    return mountinfo.table(mountinfo.parse(os.fsdecode(mount_table)), complete)


def parse_volumes(text: str) -> dict[str, Superblock]:
    """`/proc/fs/nfsfs/volumes` by device. It has those of our network namespace, whichever mount
    namespace shows them, and those that were unmounted lazily."""
    return {
        device: Superblock(
            int(version),
            str(ip_address(bytes.fromhex(address))),
            int(port, 16),
            (int(major, 16), int(minor, 16)),
        )
        for version, address, port, device, major, minor in _SUPERBLOCK.findall(text)
    }


def client_name(root: Path, mount: Mount) -> bytes:
    """What the kernel calls itself to a version 4 mount's server."""
    places = "sys/fs/nfs/net/nfs_client/identifier", "sys/module/nfs/parameters/nfs4_unique_id"
    given = (read_text(root / place) for place in places)
    unique = next((f"{each}/" for each in given if each not in ("", "(null)")), "")
    if not mount.minor_version:
        return os.fsencode(f"Linux NFSv4.0 {os.uname().nodename}/{unique}{mount.first_address}")
    return os.fsencode(f"Linux NFSv4.{mount.minor_version} {unique}{os.uname().nodename}")


def _placed(mount: Mount, block: Superblock, address: str) -> Mount:
    version, first, port, _ = block
    return mount._replace(
        address=address, version=version, port=port or NFS_PORT, first_address=first
    )
