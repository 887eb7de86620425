"""Keeps the platform's lines in `/etc/vfstab` from holding the boot.

`mdata:fetch` appends a line for each volume and never removes one, and `nfs/client` waits up to
an hour for a line whose server has moved. A line that is edited or commented out comes back,
because `mdata:fetch` looks for its first field. One that only says "no" to mounting at boot stays.
"""

import re
from collections.abc import Collection
from posixpath import normpath
from typing import Optional

# Exactly what mdata:fetch prints. A line in any other form is an administrator's.
_PLATFORM_LINE = re.compile(r"([^#\s]\S*:/\S* - /*(/.*) nfs - )yes( r[ow])")
# The record for undoing stands in the file itself, so that it cannot be lost apart from it.
_NOTE = "# guestinit (format 1) mounts this volume; `guestinit clean` restores: "


def platform_mountpoints(text: str) -> set[str]:
    """Of the platform's lines that are still on."""
    return {normpath(line[2]) for line in map(_PLATFORM_LINE.fullmatch, text.split("\n")) if line}


def disabled_mountpoints(text: str) -> set[str]:
    """Of the lines that we turned off, and that are still as we left them."""
    rows = text.split("\n")
    noted = (row[len(_NOTE) :] for row in rows if row.startswith(_NOTE))
    return platform_mountpoints("\n".join(row for row in noted if _turned_off(row) in rows))


def disable(text: str, mountpoints: Collection[str]) -> str:
    """Turns off the platform's lines for these mountpoints, each below a note of what it was.

    Today's address is turned off too: it may go stale while the zone is down.
    """
    rows = text.split("\n")
    result: list[str] = []
    for row in rows:
        match = _PLATFORM_LINE.fullmatch(row)
        if match and normpath(match[2]) in mountpoints:
            if result[-1:] != [_NOTE + row]:
                result.append(_NOTE + row)
            row = _turned_off(row)
        result.append(row)
    return "\n".join(result)


def restore(text: str, only: Optional[Collection[str]] = None) -> str:
    """Undoes `disable`, except where somebody has edited a line since."""
    result = []
    originals = {}
    for row in text.split("\n"):
        original = row.removeprefix(_NOTE)
        if original != row and (only is None or platform_mountpoints(original) & {*only}):
            originals[_turned_off(original)] = original
        else:
            result.append(originals.pop(row, row))
    return "\n".join(result)


def _turned_off(row: str) -> str:
    match = _PLATFORM_LINE.fullmatch(row)
    return f"{match[1]}no{match[3]}" if match else row
