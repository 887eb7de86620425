"""The files that the agent writes: atomic, versioned, and never needed."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, Optional, TypeVar, Union, cast, get_args, get_origin, get_type_hints

FORMAT = 1
T = TypeVar("T")

WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_text(path: Union[str, Path]) -> str:
    """A file of the system's, which counts as empty if it cannot be read."""
    with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read().strip()
    return ""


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
    """JSON documents in one folder, which count only for the machine or boot that wrote them.

    A document is a record, whose annotations say what is written and what may be read back. The
    records inside it are written by position, so each needs a type that serves the file alone, and
    that gains fields only at its end, with defaults.
    """

    def __init__(self, folder: Path, owner: str, durable: bool = False) -> None:
        self.folder = folder
        self.owner = owner
        self.durable = durable

    def read(self, name: str, kind: type[T]) -> Optional[T]:
        """None if it is missing, damaged or somebody else's."""
        with contextlib.suppress(OSError, *WRONG_SHAPE):
            fields = json.loads((self.folder / name).read_bytes())
            if (fields["format"], fields["owner"]) == (FORMAT, self.owner):
                return cast(T, decode(kind, fields))
        return None

    def write(self, name: str, document: Any, mode: int = 0o644) -> bool:
        """Only if the file differs. False if the disk would not take it, which is no failure."""
        fields = document if isinstance(document, dict) else document._asdict()
        marked = {"format": FORMAT, "owner": self.owner, **fields}
        content = json.dumps(marked, default=_encode).encode()
        with contextlib.suppress(OSError):
            if (self.folder / name).read_bytes() == content:
                return True
        try:
            write_atomically(self.folder / name, content, mode, self.durable)
        except OSError:
            return False
        return True


def decode(kind: Any, value: Any) -> Any:
    """JSON as a value of this type. A record may be an object, or an array of its fields."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Union:  # Optional
        return None if value is None else decode(parts[0], value)
    if origin in (dict, Mapping):
        return {key: decode(parts[1], item) for key, item in value.items()}
    if origin:
        return origin(decode(parts[0], item) for item in decode(list, value))
    if kind is bytes or issubclass(kind, Enum):
        return bytes.fromhex(value) if kind is bytes else kind(value)
    if fields := _fields(kind):
        given = dict(zip(fields, value)) if isinstance(value, list) else value
        needed = getattr(kind, "__required_keys__", ())
        return kind(**{n: decode(k, given[n]) for n, k in fields.items() if n in (*given, *needed)})
    if not (0 <= value < 1e15 if kind is float else isinstance(value, kind)):
        raise ValueError(value)
    return value


_fields: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _encode(value: Any) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes):
        return value.hex()
    return sorted(value)  # a frozenset
