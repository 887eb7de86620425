"""The files that the agent writes: atomic, versioned, and never needed."""

import contextlib
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, Optional, TypeVar

FORMAT = 1
T = TypeVar("T")

_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def write_atomically(path: Path, content: bytes, mode: int = 0o644, durable: bool = True) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(scratch, flags, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            scratch.unlink()
        raise


class Store:
    """JSON documents in one folder, which count only for the machine or boot that wrote them."""

    def __init__(self, folder: Path, owner: str, durable: bool = True) -> None:
        self.folder = folder
        self.owner = owner
        self.durable = durable

    def read(self, name: str, decode: Callable[[Any], T]) -> Optional[T]:
        """The decoded document, or None if it is missing, damaged or somebody else's."""
        try:
            document = json.loads((self.folder / name).read_bytes())
            if (document["format"], document["owner"]) == (FORMAT, self.owner):
                return decode(document)
        except (OSError, RecursionError, *_WRONG_SHAPE):
            pass
        return None

    def write(self, name: str, fields: Mapping[str, object], public: bool = False) -> bool:
        """False if the disk would not take it, which must never stop the agent."""
        content = json.dumps({"format": FORMAT, "owner": self.owner, **fields}).encode()
        try:
            write_atomically(self.folder / name, content, 0o644 if public else 0o600, self.durable)
        except OSError:
            return False
        return True
