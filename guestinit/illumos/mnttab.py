"""`/etc/mnttab`, the kernel's list of mounts."""

import re

from guestinit.linux.mountinfo import Line

# Tabs separate the fields, and nothing is escaped.
_ROW = re.compile(r"([^\t]+)\t(/.*)\t([^\t]+)\t([^\t]*)\t([0-9]{1,18})")


def parse(text: str) -> list[Line]:
    """Oldest mount first. Skips lines that make no sense."""
    lines = []
    for row in filter(None, map(_ROW.fullmatch, text.split("\n"))):
        source, mountpoint, fstype, listed, time = row.groups()
        pairs = (option.partition("=") for option in listed.split(",") if option)
        options = {key: value for key, _, value in pairs}
        device, mode = options.get("dev", mountpoint), "ro" if "ro" in options else "rw"
        lines.append(Line(device, "/", mountpoint, mode, fstype, source, options, int(time)))
    return lines
