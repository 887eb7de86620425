"""Finds programs without touching a remote file system, whose server may be the one that has gone.

The mount table is read afresh each time, since a volume may be mounted on a folder in PATH later.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Optional

from guestinit.runtime import folders
from guestinit.runtime.store import read_text

# Init may start us with a PATH that lacks these.
_SYSTEM = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOUNT_TABLE = "/etc/mnttab" if os.uname().sysname == "SunOS" else "/proc/self/mounts"
# Only Linux escapes a blank in a path, so the type is found from the end of the line.
_MOUNT = re.compile(r"^.*?[ \t](/.*?)[ \t](\S+)[ \t]\S*(?:[ \t][0-9]+)+$", re.MULTILINE)


class Search:
    """What can be found with the mounts as they are now."""

    def __init__(self) -> None:
        self._remote = _remote_mountpoints()
        self._folders = self._local_among(f"{os.environ.get('PATH', '')}:{_SYSTEM}")

    def find(self, name: str, root: Path = Path("/")) -> Optional[str]:
        for folder in self._folders:
            path = os.path.join(root, folder.lstrip("/"), name)
            if self._is_local(path) and os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        return None

    def is_local_binary(self, path: str) -> bool:
        """Unlike a script, it names no interpreter that could be remote."""
        if not self._is_local(path):
            return False
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read(4) == b"\x7fELF"
        except OSError:
            return False

    def environment(self, is_hook: bool) -> dict[str, str]:
        """A hook may need programs that are on a volume, so it keeps those folders, at the end."""
        environment = {**os.environ, "LC_ALL": "C"}
        others = environment.get("PATH", "").split(":") if is_hook else []
        environment["PATH"] = ":".join(dict.fromkeys(filter(None, [*self._folders, *others])))
        if not is_hook and (libraries := environment.get("LD_LIBRARY_PATH")):
            environment["LD_LIBRARY_PATH"] = ":".join(self._local_among(libraries))
        return environment

    def _local_among(self, listed: str) -> list[str]:
        return list(filter(self._is_local, dict.fromkeys(listed.split(":"))))

    def _is_local(self, path: str) -> bool:
        """A relative path could start anywhere, and one with `..` could cross a mount."""
        if not path.startswith("/") or "/../" in f"{path}/":
            return False
        return not folders.is_within(folders.follow(path, self._remote)[0], self._remote)


def find(name: str, root: Path = Path("/")) -> Optional[str]:
    return Search().find(name, root)


def _remote_mountpoints() -> Collection[str]:
    # Of several on one folder, the last is on top.
    kinds = dict(_MOUNT.findall(read_text(_MOUNT_TABLE)))
    remote = {path for path, kind in kinds.items() if kind.startswith(("nfs", *folders.MAY_BLOCK))}
    # A system that runs from a server has no other programs.
    return {*map(folders.unescape, remote - {"/", "/usr"})}
