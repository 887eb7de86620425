"""What an operator asked for by command: pins, pauses and local addresses.

That is configuration, not cache, so it lives beside the configuration file. A copy in
`state_dir` stands in for it while it is damaged.
"""

import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from guestinit.config import EVERY_VOLUME, Config
from guestinit.errors import GuestinitError
from guestinit.inputs import text, values
from guestinit.inputs.text import InputError
from guestinit.runtime.locks import locked
from guestinit.runtime.store import WRONG_SHAPE, Store, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
_LOCK_WAIT = 10
_COPY = "last-overrides.json"


class Overrides(NamedTuple):
    pins: Mapping[str, str] = {}
    paused: frozenset[str] = frozenset()
    addresses: tuple[Mapping[str, object], ...] = ()


class _Copy(NamedTuple):
    content: str


# What a damaged file with no copy stands for: any volume may have been paused.
UNKNOWN = Overrides(paused=frozenset({EVERY_VOLUME}))


def location(config_path: Path) -> Path:
    return config_path.with_name("overrides.json")


def read(config_path: Path) -> Overrides:
    """Raises InputError if the file is damaged, and OSError if it cannot be read."""
    try:
        return _parse(text.read(location(config_path)))
    except (FileNotFoundError, NotADirectoryError):
        return Overrides()


def last_good(config: Config) -> Optional[Overrides]:
    with suppress(InputError):
        if copy := _copies(config).read(_COPY, _Copy):
            return _parse(copy.content)
    return None


def keep_copy(config: Config) -> None:
    """Of a file that no command of ours has written, or of there being none."""
    with suppress(InputError, OSError, *WRONG_SHAPE):
        _copies(config).write(_COPY, _Copy(_render(read(config.path))))


def update(config: Config, change: Callable[[Overrides], Overrides]) -> bool:
    """Applies a change under a lock, and says whether it made a difference."""
    path = location(config.path)
    try:
        with locked([path.parent], ".overrides.lock", _LOCK_WAIT) as won:
            if not won:
                raise GuestinitError(f"another command is still changing {path}")
            return _rewrite(config, change)
    except OSError as error:
        raise GuestinitError(f"cannot change {path}: {error.strerror}") from error


def pin(config: Config, name: str, address: str) -> bool:
    return update(config, lambda old: old._replace(pins={**old.pins, name: address}))


def unpin(config: Config, name: str) -> bool:
    def change(old: Overrides) -> Overrides:
        return old._replace(pins={key: pin for key, pin in old.pins.items() if key != name})

    return update(config, change)


def pause(config: Config, names: Sequence[str]) -> bool:
    """No names means every volume."""
    added = frozenset(names or [EVERY_VOLUME])
    return update(config, lambda old: old._replace(paused=old.paused | added))


def resume(config: Config, names: Sequence[str], known: Sequence[str] = ()) -> bool:
    """No names means every volume. If all were paused, the rest of `known` stay so."""

    def change(old: Overrides) -> Overrides:
        paused = old.paused.union(known) if EVERY_VOLUME in old.paused else old.paused
        return old._replace(paused=paused - {EVERY_VOLUME, *names} if names else frozenset())

    return update(config, change)


def add_address(config: Config, fields: Mapping[str, object]) -> bool:
    """Replaces an entry for the same address, whatever its prefix length."""

    def change(old: Overrides) -> Overrides:
        if fields in old.addresses:
            return old
        return old._replace(addresses=(*_without(old, fields["address"]), dict(fields)))

    return update(config, change)


def remove_address(config: Config, address: str) -> bool:
    return update(config, lambda old: old._replace(addresses=_without(old, address)))


def _without(old: Overrides, address: object) -> tuple[Mapping[str, object], ...]:
    bare = values.without_prefix
    return tuple(entry for entry in old.addresses if bare(entry.get("address")) != bare(address))


def _rewrite(config: Config, change: Callable[[Overrides], Overrides]) -> bool:
    path = location(config.path)
    try:
        old, damage = read(config.path), None
    except InputError as error:
        old, damage = last_good(config) or UNKNOWN, error
    new = change(old)
    if damage:
        kept = path.with_name(f"{path.name}.damaged.{time.time_ns()}")
        os.link(path, kept)
        log.warning("%s was unusable (%s); it is kept as %s", path, damage, kept.name)
    if damage or new != old:
        write_atomically(path, _render(new).encode())
    _copies(config, durable=True).write(_COPY, _Copy(_render(new)))
    return new != old


def _copies(config: Config, durable: bool = False) -> Store:
    return Store(config.state_dir, str(location(config.path)), durable)


def _render(asked: Overrides) -> str:
    document = {"format": FORMAT, **asked._asdict(), "paused": sorted(asked.paused)}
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
            frozenset(n if n == EVERY_VOLUME else values.volume_name(n) for n in paused),
            tuple(text.fold(fields.items()) for fields in addresses),
        )
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at line {error.lineno}, column {error.colno}") from None
    except WRONG_SHAPE:
        raise InputError("it is not as guestinit wrote it") from None
