"""Asks the kernel's cache about files that nobody has open.

A walk to them would wait for the server once the cache is a minute old. To open one by its handle
waits only if the kernel has forgotten it.
"""

import stat
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.linux import evidence, libc
from guestinit.model import Mount, Witness
from guestinit.runtime import child

_TIMEOUT, _ANSWERED_IN = 10, 0.2  # seconds


def recall(
    mount: Mount, files: Collection[Witness], folders: Collection[Witness]
) -> Optional[Mapping[Witness, Witness]]:
    """Those that it remembers, each with its cached ctime. None if it cannot be asked."""
    kinds = {**dict.fromkeys(files, stat.S_IFREG), **dict.fromkeys(folders, stat.S_IFDIR)}
    with suppress(GuestinitError, OSError):
        return child.call(f"recalling {mount.mountpoint}", _TIMEOUT, _recall, mount, kinds)
    return None


def _recall(mount: Mount, kinds: Mapping[Witness, int]) -> dict[Witness, Witness]:
    """For a child, whose exit ends the threads that wait."""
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
    deadline = time.monotonic() + _ANSWERED_IN
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return found.copy()
