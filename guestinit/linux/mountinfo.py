"""`/proc/self/mountinfo`, as Linux writes it and as an LX zone imitates it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

NFS_TYPES = ("nfs", "nfs4")

# LX escapes nothing, so a mountpoint or a source may hold blanks. What follows the mountpoint has
# a fixed shape in both dialects, and marks its end.
_HEAD = re.compile(r"[0-9]+ [0-9]+ ([0-9]+:[0-9]+) ([^ ]+) (?=/)")
_MIDDLE = re.compile(r" (r[ow])(?:,[^ ]*)?(?: [a-z_]+:[0-9]+| unbindable)* - ([^ ]+) ")
_ESCAPE = re.compile(r"\\([01][0-7][0-7])")


class Line(NamedTuple):
    device: str  # "major:minor"
    root: str  # the directory of the file system that is seen at the mountpoint
    mountpoint: str
    mode: str  # "ro" if the mount or its superblock is, else "rw"
    fstype: str
    source: str
    options: Mapping[str, str]  # the superblock's; "" for a flag


def parse(text: str) -> list[Line]:
    """Skips lines that make no sense."""
    lines = []
    # Not splitlines(): a path may hold any of the other characters that it breaks at.
    for row in text.split("\n"):
        head = _HEAD.match(row)
        middle = head and _MIDDLE.search(row, head.end())
        if not head or not middle:
            continue
        source, _, listed = row[middle.end() :].rpartition(" ")
        pairs = (option.partition("=") for option in listed.split(",") if option)
        options = {unescape(key): unescape(value) for key, _, value in pairs}
        lines.append(
            Line(
                device=head[1],
                root=unescape(head[2]),
                mountpoint=unescape(row[head.end() : middle.start()]),
                mode="ro" if "ro" in options else middle[1],
                fstype=middle[2],
                source=unescape(source),
                options=options,
            )
        )
    return lines


def split_source(source: str) -> tuple[str, str]:
    """The host, without brackets, and the export, without trailing or doubled slashes."""
    if source.startswith("[") and "]:" in source:
        host, _, export = source[1:].partition("]:")
    else:
        host, _, export = source.partition(":/" if ":/" in source else ":")
    return host, "/" + "/".join(filter(None, export.split("/")))


def unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
