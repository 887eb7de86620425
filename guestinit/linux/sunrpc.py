"""The RPC transports in sysfs (Linux 5.14 and later), whose server address can be rewritten."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from guestinit.linux import sockets

SWITCHES = "sys/kernel/sunrpc/xprt-switches"


def transports(switches: Path) -> dict[str, str]:
    """Each TCP transport's folder, with its server's address."""
    found = {}
    for file in switches.glob("*/xprt-*-tcp/dstaddr"):
        with suppress(OSError):  # it has just gone
            found[f"{file.parts[-3]}/{file.parts[-2]}"] = file.read_text().strip("\0\n")
    return found


def repoint(
    switches: Path,
    names: Collection[str],
    address: str,
    former: Collection[str],
    ports: Collection[int],
) -> None:
    """Sends these transports to `address`, and ends the connections to `former` ones. Blocks."""
    # The file takes an IPv6 address too, and then every call on the mount fails.
    text = str(IPv4Address(address)).encode()
    failures: list[OSError] = []

    def rewrite(transport: str) -> None:
        try:
            descriptor = os.open(switches / transport / "dstaddr", os.O_WRONLY)
            os.write(descriptor, text)
            os.close(descriptor)
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(error)

    def drop_old_sockets() -> None:
        for previous in former:
            sockets.drop_nfs(previous, ports)

    writers = [threading.Thread(target=rewrite, args=(name,), daemon=True) for name in names]
    for writer in writers:
        writer.start()
    # A write waits while its transport is connecting, which a dead address makes last.
    time.sleep(0.01)
    for writer in writers:
        while writer.is_alive():
            drop_old_sockets()
            writer.join(0.03)
    # An old socket would sit in CLOSING, and hold up the new one.
    drop_old_sockets()
    if failures:
        raise failures[0]
