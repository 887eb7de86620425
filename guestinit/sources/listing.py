"""What is wanted, from the last good lists and the local configuration."""

import contextlib
import json
from collections.abc import Sequence

from guestinit.config import Config, Entry
from guestinit.inputs.text import InputError, load_objects, trim
from guestinit.inputs.volumes import merge
from guestinit.model import LOCAL, Listing, Problem, Wanted
from guestinit.plan.forward import forwarded
from guestinit.sources.metadata import LIST_KEYS
from guestinit.sources.record import Record


def list_wanted(config: Config, record: Record) -> Wanted:
    layers = _layers(config, record)
    wanted = merge(layers, config.pins)
    volumes = (each._replace(on_stale=each.on_stale or config.on_stale) for each in wanted.volumes)
    volumes = (forwarded(each, config.follow.forward) for each in volumes)
    local = merge([(LOCAL, config.volumes)], {})
    placed = (each.name for each in local.entries if each.mountpoint)
    faults = (Problem(key, fault.removeprefix(f"{key}: ")) for key, fault in record.faults.items())
    return wanted._replace(
        volumes=tuple(volumes),
        placed_by_root=frozenset(placed),
        problems=(*faults, *wanted.problems),
        complete=wanted.complete and len(layers) == len(LIST_KEYS) + 1,
    )


def entries_named(name: str, config: Config, record: Record) -> list[Listing]:
    """Fit for JSON, which a TOML date, a NaN or a field that was given twice is not."""
    return [
        Listing(
            origin=origin,
            fields=json.loads(json.dumps(entry.fields, default=str), parse_constant=str),
        )
        for origin, entries in _layers(config, record)
        for entry in entries
        if trim(str(entry.fields.get("name"))) == name
    ]


def _layers(config: Config, record: Record) -> list[tuple[str, Sequence[Entry]]]:
    layers: list[tuple[str, Sequence[Entry]]] = []
    for key in LIST_KEYS:
        # A key that was never read, or whose saved copy is damaged, is unknown and not empty.
        with contextlib.suppress(KeyError, InputError):
            value = record.values[key]
            layers.append((key, load_objects(key, value) if value else ()))
    return [*layers, (LOCAL, config.volumes)]
