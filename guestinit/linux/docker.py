"""The names behind Docker's NFS volumes, from the record that it keeps beside each mountpoint.

Docker looks up a volume's `addr=` itself, and gives the kernel only the address. The engine is
never asked: it may be waiting for the very server that has gone. Podman runs `mount`, so its names
are in the mount table.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from guestinit.errors import GuestinitError
from guestinit.inputs import values
from guestinit.model import Mount, is_address
from guestinit.runtime import child
from guestinit.runtime.store import WRONG_SHAPE

_MOUNTPOINT = re.compile(r"(/.*/volumes/[^/]+)/_data")  # beneath any `data-root`
_TIMEOUT, _MOST_BYTES = 2, 1 << 16


class Records:
    """Each is read once for a mount, since a volume's options cannot be changed."""

    def __init__(self) -> None:
        self._read: set[tuple[str, str, str]] = set()
        self._names: dict[tuple[str, str], str] = {}  # while any view of the file system is left

    def names(self, mounts: Sequence[Mount]) -> Mapping[str, str]:
        """By device."""
        volumes = {
            (mount.device, mount.first_address, match[1])
            for mount in mounts
            if (match := _MOUNTPOINT.fullmatch(mount.last_mountpoint))
        }
        if new := sorted(volumes - self._read):
            try:
                found = child.call("reading Docker's records", _TIMEOUT, _names_in, new)
            except GuestinitError:  # they are on a server too, and the next look tries again
                found, volumes = {}, volumes & self._read
            self._names |= found
        self._read, there = volumes, {(mount.device, mount.first_address) for mount in mounts}
        self._names = {key: name for key, name in self._names.items() if key in there}
        return {device: name for (device, _), name in self._names.items()}


def _names_in(volumes: Sequence[tuple[str, str, str]]) -> dict[tuple[str, str], str]:
    return {(device, at): name for device, at, folder in volumes if (name := name_in(folder))}


def name_in(folder: str) -> str:
    """Only from a record of root's, since whoever gives the name is trusted with the data."""
    with suppress(OSError, GuestinitError, *WRONG_SHAPE):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"{folder}/opts.json", flags), "rb") as file:
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return ""
            options = json.loads(file.read(_MOST_BYTES))["MountOpts"].split(",")
        given = [each.removeprefix("addr=") for each in options if each.startswith("addr=")]
        return "" if is_address(host := values.host(given[0])) else host
    return ""
