"""The RPC transports in sysfs (Linux 5.14 and later), whose server address can be rewritten."""

import glob
import os
import re
import threading
from collections.abc import Collection, Container, Mapping
from concurrent import futures
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Optional

from guestinit.linux import sockets
from guestinit.runtime import jobs
from guestinit.runtime.store import read_text

SWITCHES = "sys/kernel/sunrpc/xprt-switches"


def transports(switches: Path) -> dict[str, str]:
    """Each TCP transport's folder, with its server's address."""
    folders = glob.glob(f"{switches}/*/xprt-*-tcp")
    names = (folder.removeprefix(f"{switches}/") for folder in folders)
    found = {name: read_text(f"{switches}/{name}/dstaddr").strip("\0\n") for name in names}
    return {name: address for name, address in found.items() if address}  # any may have gone


def pending(switches: Path, addresses: Container[str]) -> Optional[int]:
    """How many calls to these servers wait for a reply. None on a kernel that does not say."""
    return _count(switches, transports(switches), addresses, "pending_q_len")


class Queues:
    """For threads that each ask about one server. Finding its transports means reading those of
    all servers, so the threads that ask during one listing share the next."""

    def __init__(self, switches: Path) -> None:
        self._switches, self._lock = switches, threading.Lock()
        self._listings_begun, self._listed = 0, dict[str, str]()

    def under_way(self, addresses: Container[str]) -> Optional[int]:
        """As `pending`, with the calls that have not been sent yet."""
        too_early = self._listings_begun
        with self._lock:
            if self._listings_begun == too_early:
                self._listings_begun, self._listed = too_early + 1, {}
                self._listed = transports(self._switches)
            listed = self._listed
        return _count(self._switches, listed, addresses, "tasks_queuelen")


def repoint(
    switches: Path, targets: Mapping[str, str], vacated: Collection[sockets.Server]
) -> None:
    """Sends each transport to its target, and ends the connections to `vacated` servers. Blocks."""
    # With noresvport, nothing else tells the lock manager's connection from another program's.
    vacated = {*vacated, *(peer for name in targets for peer in _peer(switches / name))}
    writes = [jobs.submit(partial(_rewrite, switches / name, to)) for name, to in targets.items()]
    # A write that finds its transport locked, by connecting or just by sending, sleeps until a
    # connection is made or ends. It may then find it locked again.
    while futures.wait(writes, 0.03).not_done:
        sockets.drop_nfs(vacated)
    # An old socket would sit in CLOSING, and hold up the new one.
    sockets.drop_nfs(vacated)
    for write in writes:
        write.result()


def restart_connecting(switches: Path, addresses: Container[str]) -> set[str]:
    """Has the transports that wait for these servers' first answer try again at once. Blocks.

    Returns the addresses of those that it cannot restart. A second caller keeps a transport locked
    until it has connected, so a write would wait for that, and then break the new connection.
    """
    locked = set()
    for name, address in transports(switches).items():
        state = read_text(switches / name / "xprt_state") if address in addresses else ""
        if "CONNECTING" in state and "LOCKED" in state:
            locked.add(address)
        elif "CONNECTING" in state:
            _rewrite(switches / name, address)
    return locked


def _peer(transport: Path) -> list[sockets.Server]:
    """None, where the kernel does not tell its port."""
    ports = re.findall("dst_port=([0-9]+)", read_text(transport / "xprt_info"))
    return [(read_text(transport / "dstaddr").strip("\0\n"), int(port)) for port in ports]


def _count(
    switches: Path, listed: Mapping[str, str], addresses: Container[str], field: str
) -> Optional[int]:
    names = (name for name, address in listed.items() if address in addresses)
    info = "\n".join(read_text(switches / name / "xprt_info") for name in names)
    counts = re.findall(f"{field}=([0-9]+)", info)
    return sum(map(int, counts)) if counts else None


def _rewrite(transport: Path, address: str) -> None:
    # The file takes an IPv6 address too, and then every call on the mount fails.
    text = str(IPv4Address(address)).encode()
    with (
        suppress(FileNotFoundError),
        open(os.open(transport / "dstaddr", os.O_WRONLY), "wb") as file,
    ):
        file.write(text)
