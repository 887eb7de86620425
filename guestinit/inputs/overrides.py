"""What an operator asked for by command: pins, pauses and local addresses.

That is configuration, not cache, so it lives beside the configuration file. A copy in
`state_dir` stands in for it while it is damaged.
"""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Optional

from guestinit.config import EVERY_VOLUME, Config, Entry
from guestinit.errors import GuestinitError
from guestinit.inputs import text, values
from guestinit.inputs.text import InputError
from guestinit.runtime.locks import locked
from guestinit.runtime.store import WRONG_SHAPE, Store, write_atomically
from guestinit.runtime.terminal import printable

log = logging.getLogger(__name__)

FORMAT = 1
_LOCK_WAIT = 10
_COPY = "last-overrides.json"


@dataclass
class Overrides:
    pins: dict[str, str] = field(default_factory=dict)
    paused: set[str] = field(default_factory=set)
    addresses: list[dict[str, Any]] = field(default_factory=list)

    def resume(self, names: Sequence[str], known: Sequence[str]) -> None:
        """No names means every volume. If all were paused, the rest of `known` stay so."""
        paused = self.paused.union(known) if EVERY_VOLUME in self.paused else self.paused
        self.paused = paused - {EVERY_VOLUME, *names} if names else set()

    def relist(self, ip: str, *entries: dict[str, str]) -> None:
        """These take the place of what is listed for the address, whatever its prefix length."""
        bare = values.without_prefix
        kept = [old for old in self.addresses if old in entries or bare(old.get("address")) != ip]
        self.addresses = kept + [new for new in entries if new not in kept]


class _Copy(NamedTuple):
    content: str


def location(config_path: Path) -> Path:
    return config_path.with_name("overrides.json")


def read(config_path: Path) -> Overrides:
    """Raises InputError if the file is damaged, and OSError if it cannot be read."""
    try:
        return _parse(text.read(location(config_path)))
    except (FileNotFoundError, NotADirectoryError):
        return Overrides()


def applied(config: Config) -> Config:
    file = location(config.path)
    try:
        asked = read(config.path)
    except (InputError, OSError) as error:
        asked, message = _stand_in(config, getattr(error, "strerror", error))
        config = config._replace(overrides_error=printable(message))
    attached = (Entry(f"{file}:addresses[{i}]", fields) for i, fields in enumerate(asked.addresses))
    return config._replace(
        pins=asked.pins, paused=frozenset(asked.paused), addresses=(*config.addresses, *attached)
    )


@contextmanager
def editing(config: Config) -> Iterator[Overrides]:
    """Under a lock. What the caller has changed is saved at the end."""
    path = location(config.path)
    try:
        with locked([path.parent], ".overrides.lock", _LOCK_WAIT) as won:
            if not won:
                raise GuestinitError(f"another command is still changing {path}")
            try:
                asked = read(config.path)
                before: Optional[str] = _render(asked)
            except InputError as damage:
                asked, before = _stand_in(config, damage)[0], None
                kept = path.with_name(f"{path.name}.damaged.{time.time_ns()}")
                os.link(path, kept)
                log.warning("%s was unusable (%s); it is kept as %s", path, damage, kept.name)
            yield asked
            if _render(asked) != before:
                write_atomically(path, _render(asked).encode())
            _copies(config, durable=True).write(_COPY, _Copy(_render(asked)))
    except OSError as error:
        raise GuestinitError(f"cannot change {path}: {error.strerror}") from error


def keep_copy(config: Config) -> None:
    """Of a file that no command of ours has written, or of there being none."""
    with suppress(InputError, OSError, *WRONG_SHAPE):
        _copies(config).write(_COPY, _Copy(_render(read(config.path))))


def _stand_in(config: Config, cause: object) -> tuple[Overrides, str]:
    """What is in force while the file is unusable, and what to say about it."""
    file = location(config.path)
    with suppress(InputError):
        if copy := _copies(config).read(_COPY, _Copy):
            return _parse(copy.content), (
                f"{file} is unusable: {cause}. Its last good copy is in force. Mend it, or let the "
                "next command that changes it start from that copy"
            )
    # Any volume may have been paused.
    return Overrides(paused={EVERY_VOLUME}), (
        f"the pins, pauses and addresses in {file} are unknown: {cause}. "
        "Mend it, or start afresh with `guestinit resume`"
    )


def _copies(config: Config, durable: bool = False) -> Store:
    return Store(config.state_dir, str(location(config.path)), durable)


def _render(asked: Overrides) -> str:
    document = {"format": FORMAT, **vars(asked), "paused": sorted(asked.paused)}
    return json.dumps(document, indent=2) + "\n"


def _parse(content: str) -> Overrides:
    try:
        document = json.loads(content)
        if document["format"] != FORMAT:
            raise InputError(f"its format is {text.quote(document['format'])}, not {FORMAT}")
        pins, paused, addresses = (document[key] for key in ("pins", "paused", "addresses"))
        if not isinstance(paused, list) or not isinstance(addresses, list):
            raise TypeError
        return Overrides(
            {values.volume_name(name): values.address(pin) for name, pin in pins.items()},
            {n if n == EVERY_VOLUME else values.volume_name(n) for n in paused},
            [text.fold(fields.items()) for fields in addresses],
        )
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at line {error.lineno}, column {error.colno}") from None
    except WRONG_SHAPE:
        raise InputError("it is not as guestinit wrote it") from None
