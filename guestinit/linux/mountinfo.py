"""`/proc/self/mountinfo`, as Linux writes it and as an LX zone imitates it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from guestinit.model import Mount, MountTable, Options, obstacle, security
from guestinit.runtime.folders import unescape

NFS_TYPES = ("nfs", "nfs4")

# LX escapes nothing, so a mountpoint or a source may hold blanks. What follows the mountpoint has
# a fixed shape in both dialects, and marks its end.
_HEAD = re.compile(r"([0-9]+) ([0-9]+) ([0-9]+:[0-9]+) ([^ ]+) (?=/)")
_MIDDLE = re.compile(r" (r[ow](?:,[^ ]*)?)((?: [a-z_]+:[0-9]+| unbindable)*) - ([^ ]+) ")


class Line(NamedTuple):
    device: str  # "major:minor"
    root: str  # the directory of the file system that is seen at the mountpoint
    mountpoint: str
    mode: str  # "ro" if the mount or its superblock is, else "rw"
    fstype: str
    source: str
    options: Mapping[str, str]  # the superblock's; "" for a flag
    time: int = 0  # when it was mounted, in seconds since 1970, which only illumos tells
    number: int = 0
    parent: int = 0  # the number of the mount that it is on
    flags: tuple[str, ...] = ()  # its own options, such as "ro" and "nosuid"
    propagation: tuple[str, ...] = ()  # "shared", "master" and the like, without their groups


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
        options = _options(listed)
        lines.append(
            Line(
                device=head[3],
                root=unescape(head[4]),
                mountpoint=unescape(row[head.end() : middle.start()]),
                mode="ro" if "ro" in options else middle[1][:2],
                fstype=middle[3],
                source=unescape(source),
                options=options,
                number=int(head[1]),
                parent=int(head[2]),
                flags=tuple(middle[1].split(",")),
                propagation=tuple(tag.partition(":")[0] for tag in middle[2].split()),
            )
        )
    return lines


def _options(listed: str) -> Mapping[str, str]:
    pairs = (option.partition("=") for option in listed.split(",") if option)
    return {unescape(key): unescape(value) for key, _, value in pairs}


def table(lines: Sequence[Line], complete: Callable[[Line, Mount], Mount]) -> MountTable:
    """`complete` adds what its kernel knows of each NFS mount."""
    lines = _bottom_up(lines)
    top, mounts = {line.mountpoint: line for line in lines}, []
    for line in (line for line in lines if line.fstype in NFS_TYPES):
        host, export = split_source(line.source)
        cover = "" if top[line.mountpoint] is line else top[line.mountpoint].fstype
        mount = Mount(line.mountpoint, export, host, line.device, line.mode, covered_by=cover)
        options = Options(
            is_tcp=line.options.get("proto", "tcp").startswith("tcp"),
            security=security("", line.options.get),
            obstacle=obstacle(host, line.options.get),
        )
        mount = mount._replace(host=host.lower().rstrip("."), options=options)
        mounts.append(complete(line, mount))
    others = {line.mountpoint: line.fstype for line in lines if line.fstype not in NFS_TYPES}
    return MountTable(tuple(mounts), others)


def _bottom_up(lines: Sequence[Line]) -> list[Line]:
    """Oldest first, but for a mount that was put beneath an older one."""
    ordered: list[Line] = []
    on_top_of: dict[tuple[int, str], Line] = {}
    for line in lines:
        cover = on_top_of.get((line.number, line.mountpoint)) if line.number else None
        ordered.insert(ordered.index(cover) if cover else len(ordered), line)
        on_top_of[line.parent, line.mountpoint] = line
    return ordered


def split_source(source: str) -> tuple[str, str]:
    """The host, without brackets, and the export, without trailing or doubled slashes."""
    if source.startswith("[") and "]:" in source:
        host, _, export = source[1:].partition("]:")
    else:
        host, _, export = source.partition(":/" if ":/" in source else ":")
    return host, "/" + "/".join(filter(None, export.split("/")))
