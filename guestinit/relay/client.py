"""The agent's end of the relay: its table, and its socket."""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import NFS_PORT
from guestinit.relay import FOLDER, process
from guestinit.runtime.store import Store

_TIMEOUT = 5


class Entry(NamedTuple):
    target: str = ""
    ports: frozenset[int] = frozenset()  # with none, the address is not relayed
    nfs: int = NFS_PORT  # the one on which the server is watched


class Table(NamedTuple):
    pid: int
    relays: dict[str, Entry]  # by the address that the kernel believes in
    is_fence: bool = False  # the process of release 0.2.0 is none


class Client:
    def __init__(self, root: Path) -> None:
        self.folder = root / FOLDER

    def table(self) -> Optional[Table]:
        """Any user may read it. A running relay writes it again within a second of its loss."""
        return Store(self.folder, "relay").read(process.TABLE, Table)

    def relays(self) -> dict[str, Entry]:
        return table.relays if (table := self.table()) else {}

    def answers(self) -> bool:
        with suppress(GuestinitError):
            self.point("", Entry())
            return True
        return False

    def point(self, address: str, entry: Entry, proven: float = 0, is_closed: bool = False) -> None:
        """`proven` is when a proof of the target began. `is_closed` voids every proof so far."""
        request = {"address": address, **entry._asdict(), "proven": proven, "is_closed": is_closed}
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(_TIMEOUT)
                sock.connect(str(self.folder / process.CONTROL))
                sock.sendall(json.dumps(request, default=sorted).encode() + b"\n")
                failure = json.loads(sock.makefile("rb").read())["error"]
        except (OSError, ValueError) as error:
            failure = f"it does not answer ({error})"
        if failure:
            raise GuestinitError(f"the relay of {address} failed: {failure}")
