"""The NFS lines of a Linux fstab or an illumos vfstab, as `[[volume]]` tables."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Optional

from guestinit.inputs import options, paths, values
from guestinit.inputs.text import InputError, quote, trim
from guestinit.model import Volume
from guestinit.runtime.terminal import printable

_TYPES = ("nfs", "nfs4")
# These are NFS too, by way of a helper that does more than mount.
_HELPED_TYPES = ("efs", "s3files", "aznfs", "alinas", "oci-fss")
_ADDRESSES = ("addr=", "clientaddr=", "mountaddr=")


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
    for number, words in _lines(text):
        notes: list[str] = []
        try:
            table = _table(words, notes)
            if table and lines.setdefault(table["mountpoint"], number) != number:
                raise InputError(f"line {lines[table['mountpoint']]} has the same mountpoint")
        except InputError as error:
            result.faults.append(printable(f"line {number}: {error}"))
            continue
        result.notes.extend(printable(f"line {number}: {note}") for note in notes)
        if table:
            result.tables.append({"name": _name(table["mountpoint"], names), **table})
    return result


def lines_with(address: str, text: str) -> Iterator[int]:
    """The numbers of the NFS lines that have it in their source or options."""
    for number, words in _lines(text):
        try:
            source, _, _, written = _fields(words) or ("",) * 4
        except InputError:  # mount may take the line all the same
            source, written = words[0], ",".join(words[1:])
        hosts = [source.partition(":/")[0], *re.findall(r"addr=([^,]+)", written, re.IGNORECASE)]
        if any(_is_spelling(host, address) for host in hosts):
            yield number


def _is_spelling(host: str, address: str) -> bool:
    with suppress(InputError):
        return values.address(host) == address
    return False


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and words, without its comment."""
    for number, line in enumerate(text.split("\n"), 1):
        yield number, re.findall(r"[^ \t\xa0]+", re.sub(r"(^|\s)#.*", "", trim(line)))


def _table(line: Sequence[str], notes: list[str]) -> Optional[dict[str, str]]:
    fields = _fields(line)
    if fields is None:
        return None
    source, place, kind, written = fields
    if kind in _HELPED_TYPES:
        notes.append(f"left out {place}: only its own helper can mount the type {kind}")
        return None
    words = options.split(written)
    if "noauto" in words and "x-systemd.automount" not in words:
        notes.append(f"skipped {place}, which is not mounted at boot")
        return None
    if dropped := [word for word in words if options.is_for_init(word)]:
        notes.append(f"left out {','.join(dropped)}: guestinit does the mounting and retrying")
    if addresses := [word for word in words if word.lower().startswith(_ADDRESSES)]:
        notes.append(f"left out {','.join(addresses)}: addresses are found at each mount")
    for word in (word for word in words if word.lower() in options.IMPLIED):
        notes.append(f"kept the flags that {word} implies, though only root can mount {place} now")
    chosen = list(options.parse([word for word in words if word not in addresses], trusted=True))
    if kind == "nfs4" and not any(option.startswith("vers=") for option in chosen):
        chosen.append("vers=4")
    host, export = paths.nfsvolume(source, trusted=True)
    volume = Volume("", host, export, paths.mountpoint(place, trusted=True), options=tuple(chosen))
    if obstacle := volume.obstacle():
        notes.append(f"{place} will be mounted, but not followed if it moves: {obstacle}")
    elif volume.security.needs_handshake:
        notes.append(f"{place} uses Kerberos or TLS, so following it needs nftables")
    table = {
        "nfsvolume": volume.nfsvolume,
        "mountpoint": volume.mountpoint,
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
    if len(words) >= 3 and kinds[2] in (*_TYPES, *_HELPED_TYPES):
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
