"""The agent's end of the relay: its table, and its socket."""

import json
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.relay import FOLDER, process
from guestinit.runtime import child
from guestinit.runtime.store import Store

_TIMEOUT = 5


class Entry(NamedTuple):
    target: str
    ports: frozenset[int]


class Table(NamedTuple):
    pid: int
    relays: dict[str, Entry]  # by the address that the kernel believes in


class Client:
    def __init__(self, root: Path) -> None:
        self.folder = root / FOLDER

    def table(self) -> Optional[Table]:
        """Any user may read it. A running relay writes it again within a second of its loss."""
        return Store(self.folder, "relay").read(process.TABLE, Table)

    def is_running(self) -> bool:
        table = self.table()
        return table is not None and child.is_alive(table.pid)

    def answers(self) -> bool:
        """Surer than `is_running`, and only for root."""
        with suppress(GuestinitError):
            self.point("", "", ())
            return True
        return False

    def point(self, address: str, target: str, ports: Collection[int]) -> None:
        """With no ports, it stops relaying that address."""
        request = {"address": address, "target": target, "ports": sorted(ports)}
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(_TIMEOUT)
                sock.connect(str(self.folder / process.CONTROL))
                sock.sendall(json.dumps(request).encode() + b"\n")
                failure = json.loads(sock.makefile("rb").read())["error"]
        except (OSError, ValueError) as error:
            failure = f"it does not answer ({error})"
        if failure:
            raise GuestinitError(f"the relay of {address} failed: {failure}")
