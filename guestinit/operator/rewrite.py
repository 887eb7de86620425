"""Decides what in one guest's metadata is out of date, and what to write in its place."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional

from guestinit.config import Entry
from guestinit.inputs import paths, values
from guestinit.inputs.text import InputError, about, load_objects, quote, trim
from guestinit.model import OWNER_KEY, PLATFORM_KEYS, Problem, is_beneath, nfs_source
from guestinit.operator.vmapi import Guest
from guestinit.operator.volapi import Stored

Find = Callable[[str, str], list[Stored]]

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{},:]', re.DOTALL)
_MOST_PROBLEMS = 10  # about one guest, so that a tenant cannot fill the report


class Change(NamedTuple):
    key: str
    volume: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.volume} in {self.key}: {self.old} -> {self.new}"


@dataclass
class Rewrite:
    texts: dict[str, str] = field(default_factory=dict)  # new values, of the keys that differ
    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def rewrite(guest: Guest, find: Find, accept_replaced: bool = False) -> Rewrite:
    result = Rewrite()
    provisioned: set[str] = set()
    for key in (key for key in (*PLATFORM_KEYS, OWNER_KEY) if key in guest.lists):
        text = guest.lists[key]
        changes: dict[int, Change] = {}
        try:
            if not isinstance(text, str):
                raise InputError(f"{key}: expected a JSON array of objects, not {quote(text)}")
            for index, entry in enumerate(load_objects(key, text)):
                try:
                    if key == OWNER_KEY:
                        change = _owner_change(entry, guest, find, provisioned)
                    else:
                        provisioned.add(_name(entry))
                        change = _platform_change(key, entry, guest, find, accept_replaced)
                except InputError as error:
                    result.problems.append(Problem(f"{guest.uuid} {entry.subject}", str(error)))
                    continue
                if change:
                    changes[index] = change
            if changes:
                edited = replace_sources(text, {at: each.new for at, each in changes.items()})
                load_objects(key, edited)  # a longer address could take it past the size limit
                result.texts[key] = edited
                result.changes += changes.values()
        except InputError as error:
            message = str(error).removeprefix(f"{key}: ")
            result.problems.append(Problem(f"{guest.uuid} {key}", message))
    if len(result.problems) > _MOST_PROBLEMS:
        more = len(result.problems) - _MOST_PROBLEMS
        result.problems[_MOST_PROBLEMS:] = [Problem(guest.uuid, f"and {more} more")]
    return result


def replace_sources(text: str, sources: Mapping[int, str]) -> str:
    """Valid JSON with `nfsvolume` changed in the entries at these places, and no other character.

    Parsing and writing it again would alter its layout, its long numbers and its repeated fields.
    """
    inside_entry = 2 if trim(text).startswith("[") else 1
    depth = index = 0
    before = ("", "")

    def edit(match: re.Match[str]) -> str:
        nonlocal depth, index, before
        token, (name, colon) = match[0], before
        before = (colon, token)
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        index += token == "," and depth == inside_entry - 1
        is_field = depth == inside_entry and colon == ":" and token.startswith('"')
        if is_field and index in sources:
            written = json.loads(name, strict=False)
            return json.dumps(sources[index]) if trim(written).casefold() == "nfsvolume" else token
        return token

    return _TOKEN.sub(edit, text)


def _platform_change(
    key: str, entry: Entry, guest: Guest, find: Find, accept_replaced: bool
) -> Optional[Change]:
    name, (old, host, export) = _name(entry), _source(entry)
    named = find(guest.owner, name)
    if not named:
        raise InputError(f"VOLAPI has no volume {name} of this guest's owner")
    same = [volume for volume in named if volume.export == export]
    volume = _choose(same or named, guest)
    if (volume.address, volume.export) == (host, export):
        return None
    new = nfs_source(_address(volume), volume.export)
    if not same and not accept_replaced:
        raise InputError(
            f"{name} is now another volume, at {new}. "
            f"To give it to this guest, run with --vm {guest.uuid} --accept-replaced"
        )
    return Change(key, name, old, new)


def _owner_change(
    entry: Entry, guest: Guest, find: Find, provisioned: set[str]
) -> Optional[Change]:
    """Only an entry that plainly copies a volume's address is ours to change."""
    name = _name(entry)
    # Over a provisioned volume, an address here is the owner's deliberate override.
    if name in provisioned or entry.fields.get("nfsvolume") is None:
        return None
    old, host, export = _source(entry)
    try:
        values.address(host)
    except InputError:
        return None  # the guest follows a name by itself
    same = [
        volume
        for volume in find(guest.owner, name)
        if volume.address and (export == volume.export or is_beneath(export, volume.export))
    ]
    if not same or any(volume.address == host for volume in same):
        return None
    return Change(OWNER_KEY, name, old, nfs_source(_address(_choose(same, guest)), export))


def _choose(volumes: list[Stored], guest: Guest) -> Stored:
    volumes = [volume for volume in volumes if guest.uuid in volume.refs] or volumes
    if len(volumes) > 1:
        raise InputError(f"the owner has {len(volumes)} volumes named {volumes[0].name}")
    return volumes[0]


def _address(volume: Stored) -> str:
    if volume.state != "ready":
        raise InputError(f"volume {volume.name} is {quote(volume.state)}, not ready")
    if volume.address is None:
        raise InputError(f"VOLAPI gives volume {volume.name} no usable filesystem_path")
    return volume.address


def _name(entry: Entry) -> str:
    with about("name "):
        return values.volume_name(entry.fields.get("name"))


def _source(entry: Entry) -> tuple[str, str, str]:
    """`nfsvolume` as written, its host and its export."""
    with about("nfsvolume "):
        written = values.string(entry.fields.get("nfsvolume"))
        return (written, *paths.nfsvolume(written, trusted=False))
