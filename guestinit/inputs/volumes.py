"""Lists of volumes, merged by name and checked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional, Union

from guestinit.config import Entry
from guestinit.inputs import options, paths, values
from guestinit.inputs.text import MOST_ENTRIES, InputError, fold
from guestinit.model import LOCAL, Hooks, InvalidVolume, Problem, Volume, Wanted


def on_stale(value: object) -> str:
    return values.choice(value, ("report", "remount"))


# Metadata is only data, so these are read from local files alone.
_LOCAL_PARSERS: dict[str, Callable[[object], Any]] = {
    "stop": values.command,
    "start": values.command,
    "hook_timeout": values.period,
    "on_stale": on_stale,
}
FIELDS = ("name", "nfsvolume", "mountpoint", "mode", "readonly", "options", "type", *_LOCAL_PARSERS)
_SPELLINGS = {name.replace("_", ""): name for name in FIELDS}
_MAY_BE_BLANK = ("type", "mode", "readonly", "on_stale")
_MODES = ("rw", "ro")
_TWO_MODES = "mode, readonly and options disagree on ro or rw"


class _Field(NamedTuple):
    """One field as one entry gave it. A stronger entry may replace it, fault and all."""

    entry: Entry
    origin: str
    value: Any = None
    fault: Optional[str] = None


def field_name(written: str) -> str:
    """Reads `read_only` and `mount-point` as the fields that they can only mean."""
    return _SPELLINGS.get(written.replace("_", "").replace("-", "").replace(" ", ""), written)


def merge(layers: Sequence[tuple[str, Sequence[Entry]]], pins: Mapping[str, str]) -> Wanted:
    """`layers` holds each origin with its entries, weakest first."""
    merged: dict[str, dict[str, _Field]] = {}
    problems = []
    for origin, entries in layers:
        for entry in entries:
            given = list(_read(entry, origin))
            name = dict(given).get("name") or _Field(entry, origin, fault=_missing("name", entry))
            if name.fault:
                problems.append(Problem(entry.subject, name.fault))
            else:
                _overlay(merged.setdefault(name.value, {}), given)
    complete = not problems

    volumes: dict[str, Volume] = {}  # by mountpoint
    invalid = []
    for fields in merged.values():
        result = _build(fields, volumes)
        if isinstance(result, Volume):
            volumes[result.mountpoint] = result.pinned(pins.get(result.name))
        else:
            reason = str(result.fault)
            place = fields["mountpoint"].value if "mountpoint" in fields else None
            invalid.append(InvalidVolume(fields["name"].value, place, result.origin, reason))
            problems.append(Problem(result.entry.subject, reason))
    return Wanted(tuple(volumes.values()), tuple(invalid), tuple(problems), complete)


def _read(entry: Entry, origin: str) -> Iterator[tuple[str, _Field]]:
    """Each field that it gives. `readonly`, and `ro` or `rw` in options, give the mode too."""
    trusted = origin == LOCAL
    parsers: dict[str, Callable[[object], Any]] = {
        "name": values.volume_name,
        "type": lambda value: values.choice(value, ("tritonnfs", "nfs")),
        "nfsvolume": lambda value: paths.nfsvolume(value, trusted),
        "mountpoint": lambda value: paths.mountpoint(value, trusted),
        "mode": lambda value: values.choice(value, _MODES),
        "readonly": lambda value: "ro" if values.boolean(value) else "rw",
        "options": lambda value: options.parse(value, trusted),
        **(_LOCAL_PARSERS if trusted else {}),
    }
    for name, value in fold((field_name(k), v) for k, v in entry.fields.items()).items():
        is_blank = isinstance(value, str) and not value.strip()
        if name not in parsers or value is None or (is_blank and name in _MAY_BE_BLANK):
            continue
        try:
            field = _Field(entry, origin, parsers[name](value))
        except InputError as error:
            field = _Field(entry, origin, fault=f"{name} {error}")
        if name == "options" and field.value:
            yield from (("mode", field._replace(value=o)) for o in field.value if o in _MODES)
            field = field._replace(value=tuple(o for o in field.value if o not in _MODES))
        yield "mode" if name == "readonly" else name, field


def _overlay(merged: dict[str, _Field], fields: Sequence[tuple[str, _Field]]) -> None:
    """A later list wins. Within one list, order means nothing, so a disagreement is a fault."""
    for name, field in fields:
        earlier = merged.get(name)
        if earlier is None or _list_of(earlier) != _list_of(field) or field.fault:
            merged[name] = field
        elif not earlier.fault and earlier.value != field.value:
            twice = f"the name {dict(fields)['name'].value} is also in {earlier.entry.subject}"
            fault = _TWO_MODES if earlier.entry is field.entry else f"{twice}, with another {name}"
            merged[name] = field._replace(value=None, fault=fault)


def _list_of(field: _Field) -> tuple[str, str]:
    return field.origin, field.entry.subject.rpartition("[")[0]


def _build(fields: Mapping[str, _Field], taken: Mapping[str, Volume]) -> Union[Volume, _Field]:
    """The volume, or the field that is at fault."""
    for field in fields.values():
        if field.fault:
            return field
    name = fields["name"]
    for needed in ("nfsvolume", "mountpoint"):
        if needed not in fields:
            return name._replace(fault=_missing(needed, name.entry))
    source, place = fields["nfsvolume"], fields["mountpoint"]
    if place.value in taken:
        other = taken[place.value].name
        return place._replace(fault=f"mountpoint {place.value} is already that of {other}")
    if len(taken) >= MOST_ENTRIES:
        return name._replace(fault=f"more volumes than the limit of {MOST_ENTRIES:,}")

    given = {key: field.value for key, field in fields.items()}
    stop, start = given.get("stop", ()), given.get("start", ())
    hooks = Hooks(stop, start, given.get("hook_timeout", Hooks().timeout))
    return Volume(
        name=name.value,
        host=source.value[0],
        export=source.value[1],
        mountpoint=place.value,
        mode=given.get("mode", "rw"),
        options=given.get("options", ()),
        origin=source.origin,
        hooks=hooks if stop or start else None,
        on_stale=given.get("on_stale"),
    )


def _missing(needed: str, entry: Entry) -> str:
    if not entry.fields:
        return "an entry must be an object with a name"
    near = values.nearest(needed, [name for name in entry.fields if name.isidentifier()][:32], 0.7)
    hint = f"; is {near} a misspelling?" if near not in (None, needed) else ""
    return f"{needed} is missing{hint}"
