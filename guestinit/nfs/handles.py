"""Tells the file handles that have a random part from those that another volume could share."""

import re

_BY_RANDOM_VOLUME_ID = re.compile(
    rb"\x01\x00[\x05-\x07].{9,}"  # Linux's, where the export is known by its UUID
    rb"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # sdc-nfs's
    # illumos's, whose first word is random on ZFS and a device number elsewhere.
    rb"|.{4}.(?!\0\0\0).{3}\x0a\0.{10}\x0a\0.{10}(.{4})?",
    re.DOTALL,
)
# By the type of a Linux file id, its length and where its generation is. These are ext4's and
# XFS's, which draw it at random. ZFS and btrfs count it up, and their ids have other lengths.
_GENERATION_AT = {(1, 8): 4, (2, 16): 4, (0x81, 12): 8, (0x82, 24): 8}
_LINUX_FSID_SIZES = {0: 8, 1: 4, 2: 12, 3: 8, 4: 8}
_GANESHA_FSID_SIZES = {0x40: 0, 0x41: 8, 0x42: 8, 0x43: 16, 0x44: 8, 0x45: 8}


def has_random_id(handle: bytes) -> bool:
    """A format that we do not know may be a hash of the path, or a count."""
    if _BY_RANDOM_VOLUME_ID.fullmatch(handle):
        return True
    kind, file_id = _linux_file_id(handle)
    at = _GENERATION_AT.get((kind, len(file_id)))
    return at is not None and any(file_id[at : at + 4])


def _linux_file_id(handle: bytes) -> tuple[int, bytes]:
    """Its type and bytes, as Linux's server or Ganesha's VFS backend wraps them."""
    if len(handle) > 4 and handle[:2] == b"\1\0" and handle[2] in _LINUX_FSID_SIZES:
        return handle[3], handle[4 + _LINUX_FSID_SIZES[handle[2]] :]
    if len(handle) > 5 and handle[0] == 0x43 and handle[5] in _GANESHA_FSID_SIZES:
        wrapped = handle[6 + _GANESHA_FSID_SIZES[handle[5]] : 5 + handle[4]]
        return int.from_bytes(wrapped[:1], "big"), wrapped[1:]
    return 0, b""
