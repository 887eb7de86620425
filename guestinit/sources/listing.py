"""What is wanted, from the last good lists and the local configuration.

An answer of None stands for a guest that has no metadata service.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Optional

from guestinit.config import Config, Entry
from guestinit.inputs.text import InputError, load_objects, trim
from guestinit.inputs.volumes import merge
from guestinit.model import LOCAL, Listing, Problem, Wanted
from guestinit.sources.metadata import LIST_KEYS
from guestinit.sources.record import Answer


def list_wanted(config: Config, answer: Optional[Answer]) -> Wanted:
    layers = _layers(config, answer)
    wanted = merge(layers, config.pins)
    volumes = (each._replace(on_stale=each.on_stale or config.on_stale) for each in wanted.volumes)
    local = merge([(LOCAL, config.volumes)], {})
    placed = (
        each.name for some in (local.volumes, local.invalid) for each in some if each.mountpoint
    )
    wanted = wanted._replace(volumes=tuple(volumes), placed_by_root=frozenset(placed))
    if answer is None:
        return wanted
    faults = (Problem(key, fault.removeprefix(f"{key}: ")) for key, fault in answer.faults.items())
    return wanted._replace(
        problems=(*faults, *wanted.problems),
        complete=wanted.complete and len(layers) == len(LIST_KEYS) + 1,
    )


def entries_named(name: str, config: Config, answer: Optional[Answer]) -> list[Listing]:
    """Fit for JSON, which a TOML date, a NaN or a field that was given twice is not."""
    return [
        Listing(
            origin=origin,
            fields=json.loads(json.dumps(entry.fields, default=str), parse_constant=str),
        )
        for origin, entries in _layers(config, answer)
        for entry in entries
        if trim(str(entry.fields.get("name"))) == name
    ]


def _layers(config: Config, answer: Optional[Answer]) -> list[tuple[str, Sequence[Entry]]]:
    layers: list[tuple[str, Sequence[Entry]]] = []
    values = answer.values if answer else {}
    for key in LIST_KEYS:
        # A key that was never read, or whose saved copy is damaged, is unknown and not empty.
        with contextlib.suppress(KeyError, InputError):
            layers.append((key, load_objects(key, values[key]) if values[key] else ()))
    return [*layers, (LOCAL, config.volumes)]
