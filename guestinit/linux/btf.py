"""The kernel's description of its own types, in /sys/kernel/btf."""

import struct
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

FOLDER = "sys/kernel/btf"

_STRUCT, _FUNCTION = 4, 12
# By kind: the words that follow a record's first three, and those for each of its members.
_FIXED = {1: 1, 3: 3, 14: 1, 17: 1}
_EACH = {4: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}


def look_up(folder: Path, modules: Iterable[str], names: Collection[str]) -> dict[str, int]:
    """The id of each `function`, and the offset in bytes of each `struct.member`, that is there."""
    types, strings = _sections((folder / "vmlinux").read_bytes())
    found = _search(types, strings, names)
    for path in filter(Path.exists, (folder / module for module in modules)):
        types, more = _sections(path.read_bytes())
        found = {**_search(types, strings + more, names), **found}
    return found


def _sections(data: bytes) -> tuple[bytes, bytes]:
    start, types, types_size, strings, strings_size = struct.unpack_from("=4x5I", data)
    return data[start + types :][:types_size], data[start + strings :][:strings_size]


def _search(types: bytes, strings: bytes, names: Collection[str]) -> dict[str, int]:
    parts = {part for name in names for part in name.split(".")}
    named = {strings.find(b"\0%s\0" % part.encode()) + 1: part for part in parts}
    named.pop(0, None)
    words, found, at = memoryview(types).cast("I"), {}, 0
    size, end = cache(_size), len(words)
    # A move may be waiting, and there are over 100,000 records.
    for number in range(1, end):
        if at >= end:
            break
        if words[at] in named:
            name, (kind, count) = named[words[at]], _kind_and_count(words[at + 1])
            if kind == _FUNCTION:
                found[name] = number
            for member in range(at + 3, at + 3 + 3 * count, 3) if kind == _STRUCT else ():
                found[f"{name}.{named.get(words[member])}"] = (words[member + 2] & 0xFFFFFF) // 8
        at += size(words[at + 1])
    return {name: found[name] for name in names if name in found}


def _kind_and_count(info: int) -> tuple[int, int]:
    return info >> 24 & 31, info & 0xFFFF


def _size(info: int) -> int:
    """A record's, in words."""
    kind, count = _kind_and_count(info)
    return 3 + _FIXED.get(kind, 0) + _EACH.get(kind, 0) * count
