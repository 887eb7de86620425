"""The NFS lines of a Linux fstab or an illumos vfstab, as `[[volume]]` tables."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Optional

from guestinit.inputs import options, paths
from guestinit.inputs.text import InputError, quote, trim
from guestinit.model import nfs_source
from guestinit.runtime.terminal import printable

_TYPES = ("nfs", "nfs4")
# These speak to mount(8) or to init, whose part guestinit takes over.
_DROPPED = re.compile(r"bg|retry=.*|x-.*|comment=.*|(no)?(users?|owner|bootwait|xattr)|_rnetdev")


@dataclass
class Import:
    tables: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out on purpose
    faults: list[str] = field(default_factory=list)  # NFS lines that could not be converted

    def toml(self) -> str:
        return "\n".join(
            "[[volume]]\n"
            + "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())
            for table in self.tables
        )


def convert(text: str) -> Import:
    result = Import()
    names: dict[str, int] = {}
    lines: dict[str, int] = {}  # by mountpoint
    for number, line in enumerate(text.split("\n"), 1):
        notes: list[str] = []
        try:
            table = _table(re.sub(r"(^|\s)#.*", "", trim(line)).replace("\xa0", " "), notes)
            if table and lines.setdefault(table["mountpoint"], number) != number:
                raise InputError(f"line {lines[table['mountpoint']]} has the same mountpoint")
        except InputError as error:
            result.faults.append(printable(f"line {number}: {error}"))
            continue
        result.notes.extend(printable(f"line {number}: {note}") for note in notes)
        if table:
            result.tables.append({"name": _name(table["mountpoint"], names), **table})
    return result


def _table(line: str, notes: list[str]) -> Optional[dict[str, str]]:
    fields = _fields(re.findall(r"[^ \t]+", line))
    if fields is None:
        return None
    source, place, kind, written = fields
    words = written.split(",")
    if "noauto" in words and "x-systemd.automount" not in words:
        notes.append(f"skipped {place}, which is not mounted at boot")
        return None
    dropped = [word for word in words if _DROPPED.fullmatch(word.lower()) or word == "noauto"]
    if dropped:
        notes.append(f"left out {','.join(dropped)}: guestinit does the mounting and retrying")
    chosen = list(options.parse([word for word in words if word not in dropped], trusted=True))
    if kind == "nfs4" and not any(option.startswith("vers=") for option in chosen):
        chosen.append("vers=4")
    table = {
        "nfsvolume": nfs_source(*paths.nfsvolume(source, trusted=True)),
        "mountpoint": paths.mountpoint(place),
        "mode": "ro" if "ro" in chosen else "rw",
        "options": ",".join(option for option in chosen if option not in ("ro", "rw")),
    }
    return {key: value for key, value in table.items() if value}


def _fields(words: Sequence[str]) -> Optional[tuple[str, str, str, str]]:
    """Source, mountpoint, type and options, or None for a line that is not about NFS."""
    kinds = [word.lower() for word in words]
    if len(words) >= 4 and words[1] == "-" and kinds[3] in _TYPES:
        if len(words) != 7:
            raise InputError(f"a line of vfstab has 7 fields, not {len(words)}")
        written = ("" if words[6] == "-" else words[6]) + ("" if kinds[5] == "yes" else ",noauto")
        return words[0], words[2], kinds[3], written
    if len(words) >= 3 and kinds[2] in _TYPES:
        stray = next((word for word in words[4:] if not word.isdigit()), None)
        if stray:
            raise InputError(f"did not expect {quote(stray)}; options take no spaces")
        return _unescape(words[0]), _unescape(words[1]), kinds[2], "".join(words[3:4])
    if words and ":/" in words[0] and set(kinds) & set(_TYPES):
        raise InputError(r"the type is not the third field; a space in a path is written \040")
    return None


def _unescape(word: str) -> str:
    raw = re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), word.encode())
    return raw.decode(errors="replace")


def _name(mountpoint: str, taken: dict[str, int]) -> str:
    """The last part of the mountpoint, numbered if need be. `taken` counts each name's uses."""
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", mountpoint.rpartition("/")[2]).strip("-.")[:200]
    name = stem = stem or "volume"
    while name in taken:
        taken[stem] += 1
        name = f"{stem}-{taken[stem]}"
    taken[name] = 1
    return name
