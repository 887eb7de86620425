"""`/etc/mnttab`, the kernel's list of mounts."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Tabs separate the fields, and nothing is escaped.
_ROW = re.compile(r"([^\t]+)\t(/.*)\t([^\t]+)\t([^\t]*)\t([0-9]{1,18})")


class Line(NamedTuple):
    source: str
    mountpoint: str
    fstype: str
    options: Mapping[str, str]  # "" for a flag
    time: int  # when it was mounted, in seconds since 1970

    @property
    def device(self) -> str:
        return self.options.get("dev", self.mountpoint)

    @property
    def mode(self) -> str:
        return "ro" if "ro" in self.options else "rw"


def parse(text: str) -> list[Line]:
    """Oldest mount first. Skips lines that make no sense."""
    lines = []
    for row in filter(None, map(_ROW.fullmatch, text.split("\n"))):
        pairs = (option.partition("=") for option in row[4].split(",") if option)
        options = {key: value for key, _, value in pairs}
        lines.append(Line(row[1], row[2], row[3], options, int(row[5])))
    return lines
