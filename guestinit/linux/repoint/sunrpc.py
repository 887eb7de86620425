"""The RPC transports in sysfs (Linux 5.14 and later), whose server address can be rewritten."""

import os
import threading
import time
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from guestinit.linux import sockets

SWITCHES = "sys/kernel/sunrpc/xprt-switches"
_NO_TASKS = b"\ntasks_queuelen=0\n"
_LULL_WITHIN = 1  # seconds


def transports(switches: Path) -> dict[str, str]:
    """Each TCP transport's folder, with its server's address."""
    found = {}
    for switch in _names(str(switches)):
        for name in _names(f"{switches}/{switch}"):
            if name.startswith("xprt-") and name.endswith("-tcp"):
                with (
                    suppress(OSError),
                    open(f"{switches}/{switch}/{name}/dstaddr", "rb", 0) as file,
                ):
                    found[f"{switch}/{name}"] = file.read(64).decode().strip("\0\n")
    return found


def _names(folder: str) -> list[str]:
    """Any of them may go at any moment."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _rewrite_in_lull(folder: str, text: bytes, deadline: float) -> bool:
    """A request that is cut off while the server works on it costs its caller many seconds."""
    with (
        suppress(OSError),
        open(f"{folder}/xprt_info", "rb", 0) as info,
        open(os.open(f"{folder}/dstaddr", os.O_WRONLY), "wb", 0) as address,
    ):
        while _NO_TASKS not in os.pread(info.fileno(), 1024, 0):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        address.write(text)
        return True
    return False


def repoint(
    switches: Path,
    targets: Mapping[str, str],
    vacated: Collection[sockets.Server],
    working: Container[str] = (),
) -> None:
    """Sends each transport to its target, and ends the connections to `vacated` servers. Blocks.

    Those that are still `working` first get a moment to finish their calls.
    """
    # The file takes an IPv6 address too, and then every call on the mount fails.
    texts = {name: str(IPv4Address(address)).encode() for name, address in targets.items()}
    deadline = time.monotonic() + _LULL_WITHIN
    waiting = [
        (name, text)
        for name, text in texts.items()
        if not (name in working and _rewrite_in_lull(f"{switches}/{name}", text, deadline))
    ]
    failures: list[OSError] = []

    def rewrite() -> None:
        while True:
            try:
                transport, text = waiting.pop()
                descriptor = os.open(f"{switches}/{transport}/dstaddr", os.O_WRONLY)
                os.write(descriptor, text)
                os.close(descriptor)
            except IndexError:
                return
            except FileNotFoundError:
                pass
            except OSError as error:
                failures.append(error)

    # A write waits while its transport is connecting, which a dead address makes last. All must
    # have begun before a socket is dropped, so each time that they stall, the writers are doubled.
    writers: list[threading.Thread] = []
    while waiting:
        for _ in range(len(writers) or 1):
            writers.append(threading.Thread(target=rewrite, daemon=True))
            writers[-1].start()
        left = None
        while left != (left := len(waiting)):
            writers[-1].join(0.01)
    for writer in writers:
        while writer.is_alive():
            sockets.drop_nfs(vacated)
            writer.join(0.03)
    # An old socket would sit in CLOSING, and hold up the new one.
    sockets.drop_nfs(vacated)
    if failures:
        raise failures[0]
