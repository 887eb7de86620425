"""Bytes to text, and text to JSON or TOML documents, within limits."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable

from guestinit.config import Entry
from guestinit.errors import ConfigError, GuestinitError
from guestinit.runtime import nesting
from guestinit.runtime.terminal import printable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 1 << 20
MOST_ENTRIES = 1024

_PADDING = "\ufeff\u200b\u2060"  # invisible, and picked up by copying from a web page
# What a file that is not valid TOML may hold, and how to mend it.
_TOML_SLIPS = {
    "[\u2018\u2019\u201c\u201d]": '; use straight quotes (")',
    "```": "; remove the lines of backticks",
    "\xa0": "; replace the no-break spaces with plain ones",
    r"(?ms)^\[volume\].*^\[volume\]": "; each volume begins with [[volume]]",
    r"= *(?!true|false)[A-Za-z/]": "; text goes in quotes",
}


class InputError(GuestinitError):
    """A value or a file cannot be understood."""


@dataclass(frozen=True)
class Clash:
    """Stands in for a field that one object gives twice, with different values."""

    first: object
    second: object

    def __repr__(self) -> str:
        return "two different values"


@contextmanager
def about(prefix: str, kind: type[GuestinitError] = InputError) -> Iterator[None]:
    """Says at the start of an InputError's message what it is about."""
    try:
        yield
    except InputError as error:
        raise kind(printable(f"{prefix}{error}")) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a fault in reading or understanding a file into a ConfigError that names the file."""
    try:
        with about(f"{path}: ", ConfigError):
            yield
    except OSError as error:
        raise ConfigError(printable(f"cannot read {path}: {error.strerror}")) from None


def quote(value: object) -> str:
    """A value as a message may show it."""
    text = value if isinstance(value, str) else json.dumps(value, default=repr)
    text = printable(text[:80]) + ("..." if len(text) > 80 else "")
    return f'"{text}"' if isinstance(value, str) else text


def trim(text: str) -> str:
    return text.strip().strip(_PADDING).strip()


def decode(raw: bytes) -> str:
    """UTF-8, or what Windows saves, with Unix line ends and no byte-order mark."""
    _check_size(len(raw))
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line, encoding = raw.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise InputError(f"line {line} is not {encoding} text; save it as UTF-8") from None
    return text.lstrip("\ufeff").rstrip("\x1a")


def read(path: Path) -> str:
    """A file's text. Raises OSError too."""
    with path.open("rb") as file:
        return decode(file.read(MOST_BYTES + 1))


def fold(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """An object's fields under trimmed, lower-case names."""
    fields: dict[str, object] = {}
    for written, value in pairs:
        name = trim(written).casefold()
        earlier = fields.setdefault(name, value)
        if earlier is not value and earlier != value and not isinstance(earlier, Clash):
            fields[name] = Clash(earlier, value)
    return fields


def load_toml(text: str) -> Any:
    # The parser's memory grows steeply with a number or a dotted key.
    if re.search(r"\b\w{10001}", text):
        raise InputError("a name or number is longer than the limit of 10,000 characters")
    if re.search(r"""(?:\.[\w "'-]+){1000}""", text):
        raise InputError(nesting.TOO_DEEP)
    try:
        return _within_depth(tomllib.loads, text)
    except ValueError as error:
        bare = re.sub("#.*", "", text)
        hint = next((hint for slip, hint in _TOML_SLIPS.items() if re.search(slip, bare)), "")
        raise InputError(f"not valid TOML: {printable(str(error)[:200])}{hint}") from None


def _load_json(text: str) -> Any:
    loads = partial(json.loads, object_pairs_hook=fold, parse_int=_integer, strict=False)
    try:
        return _within_depth(loads, text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON at {where}: {_explain(error)}") from None


def load_objects(key: str, text: str) -> tuple[Entry, ...]:
    """A metadata value's entries. One that is not an object has no fields."""
    with about(f"{key}: "):
        _check_size(len(text.encode(errors="replace")))
        # An owner blanks a key to empty it. From the platform, a blank is a failed answer.
        if not trim(text) and key.startswith("guestinit:"):
            return ()
        value = _load_json(trim(text))
        items = [value] if isinstance(value, dict) else value
        if not isinstance(items, list):
            raise InputError(f"expected a JSON array of objects, not {quote(value)}")
        if len(items) > MOST_ENTRIES:
            raise InputError(f"more entries than the limit of {MOST_ENTRIES:,}")
    return tuple(
        Entry(f"{key}[{index}]", item if isinstance(item, dict) else {})
        for index, item in enumerate(items)
    )


def _within_depth(loads: Callable[[str], object], text: str) -> object:
    with suppress(RecursionError):
        if not nesting.is_too_deep(document := loads(text)):
            return document
    raise InputError(nesting.TOO_DEEP)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError("larger than the limit of 1 MiB")


def _integer(digits: str) -> float:
    # Converting a very long integer takes quadratic time.
    return int(digits) if len(digits) < 40 else float(digits)


def _explain(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc:
        return "the value is blank"
    if not rest or error.msg.startswith("Unterminated"):
        return "it ends too soon"
    if rest[0] in "'\u2018\u2019\u201c\u201d":
        return 'use straight double quotes (")'
    if re.match(r",\s*[\]}]", before[-1:] + rest) or re.match(r",\s*[\]}]", rest):
        return "remove the comma before the closing bracket"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if error.msg == "Extra data" and rest.lstrip(", \n").startswith("{"):
        return "several objects go in one array: [{...}, {...}]"
    return f"did not expect {quote(rest[:20])}"
