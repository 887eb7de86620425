"""Asks the kernel's cache about files that nobody has open.

A walk to them would wait for the server once the cache is a minute old. To open one by its handle
waits only if the kernel has forgotten it.
"""

import re
import stat
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.linux import evidence, libc, mountstats
from guestinit.model import Mount, Witness
from guestinit.runtime import child
from guestinit.runtime.store import read_text

_TIMEOUT, _SETTLE = 10, 0.05  # seconds


def has_forgotten(proc: Path) -> bool:
    """Whether it has dropped anything from such caches since the boot, to free memory."""
    return "\nslabs_scanned 0\n" not in read_text(proc / "vmstat")


def unchanged(proc: Path) -> set[str]:
    """The mountpoints through which nothing has been changed. A version 4 OPEN may make a file."""
    return {
        path
        for path, section in dict(mountstats.sections(proc)).items()
        if not mountstats.changes(section)
        if b"\topts:\tro," in section or not re.search(rb" OPEN: [1-9]", section)
    }


def recall(
    mount: Mount, files: Collection[Witness], folders: Collection[Witness]
) -> Optional[Mapping[Witness, Witness]]:
    """Those that it remembers, each with its cached ctime. None if it cannot be asked."""
    if not mount.is_shown or mount.namespace:
        return None
    kinds = {**dict.fromkeys(files, stat.S_IFREG), **dict.fromkeys(folders, stat.S_IFDIR)}
    with suppress(GuestinitError, OSError):
        return child.call(f"recalling {mount.mountpoint}", _TIMEOUT, _recall, mount, kinds)
    return None


def _recall(mount: Mount, kinds: Mapping[Witness, int]) -> Optional[dict[Witness, Witness]]:
    """For a child, whose exit ends the threads that wait. The root shows that asking works."""
    if (root := evidence.describe(mount)) is None:
        return None
    kinds = {**kinds, root: stat.S_IFDIR}
    found, namespace = {}, libc.cover_root(mount.mountpoint)
    asking = threading.Semaphore(0)

    def look(file: Witness) -> None:
        libc.join(namespace)  # not the whole process, whose C library reads files
        asking.release()
        with suppress(OSError):
            descriptor = libc.open_handle(evidence.wrap(file, kinds[file]))
            cached = libc.cached_stat("", at=descriptor)
            if cached.device == mount.device:
                found[file] = file._replace(changed=cached.changed, is_outdated=cached.is_outdated)

    threads = [threading.Thread(target=look, args=[file], daemon=True) for file in kinds]
    for thread in threads:
        thread.start()
        asking.acquire()
    # However slow the guest, each must have ended or be waiting for the server, and stay so.
    waiting: list[threading.Thread] = []
    while threads != waiting:
        waiting = [thread for thread in threads if _is_blocked(thread)]
        time.sleep(_SETTLE)
        threads = [thread for thread in threads if thread.is_alive()]
        waiting = [thread for thread in waiting if _is_blocked(thread)]
    return found.copy() if found.pop(root, None) else None


def _is_blocked(thread: threading.Thread) -> bool:
    status = read_text(f"/proc/self/task/{thread.native_id}/stat")
    return status.rpartition(") ")[2].startswith("D")
