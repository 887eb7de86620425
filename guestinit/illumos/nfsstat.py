"""`nfsstat -m`, the only place that shows which version a mount negotiated."""

import re

_ENTRY = re.compile(r"^(/.*) from (.+)\n Flags:\s+vers=([0-9])", re.MULTILINE)


def versions(text: str) -> dict[str, int]:
    """By "MOUNTPOINT from SOURCE", which cannot be split, since either may hold those words."""
    return {f"{path} from {source}": int(version) for path, source, version in _ENTRY.findall(text)}
