"""The RPC transports in sysfs (Linux 5.14 and later), whose server address can be rewritten."""

import glob
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from guestinit.linux import sockets

SWITCHES = "sys/kernel/sunrpc/xprt-switches"


def transports(switches: Path) -> dict[str, str]:
    """Each TCP transport's folder, with its server's address."""
    found = {}
    # Any of them may go at any moment, which pathlib's glob does not expect.
    for file in map(Path, glob.glob(f"{glob.escape(str(switches))}/*/xprt-*-tcp/dstaddr")):
        with suppress(OSError):
            found[f"{file.parts[-3]}/{file.parts[-2]}"] = file.read_text().strip("\0\n")
    return found


def repoint(switches: Path, targets: Mapping[str, str], vacated: sockets.Servers) -> None:
    """Sends each transport to its target, and ends the connections to `vacated` servers. Blocks."""
    # The file takes an IPv6 address too, and then every call on the mount fails.
    texts = {name: str(IPv4Address(address)).encode() for name, address in targets.items()}
    failures: list[OSError] = []

    def rewrite(transport: str) -> None:
        try:
            descriptor = os.open(switches / transport / "dstaddr", os.O_WRONLY)
            os.write(descriptor, texts[transport])
            os.close(descriptor)
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(error)

    writers = [threading.Thread(target=rewrite, args=(name,), daemon=True) for name in texts]
    for writer in writers:
        writer.start()
    # A write waits while its transport is connecting, which a dead address makes last.
    time.sleep(0.01)
    for writer in writers:
        while writer.is_alive():
            sockets.drop_nfs(vacated)
            writer.join(0.03)
    # An old socket would sit in CLOSING, and hold up the new one.
    sockets.drop_nfs(vacated)
    if failures:
        raise failures[0]
