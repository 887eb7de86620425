"""nfsmount.conf. mount.nfs would miss a section for a server's name, since we give it an address,
and our probes must use the same version and port as the mount."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from guestinit.inputs import options
from guestinit.inputs.text import InputError
from guestinit.model import Volume
from guestinit.runtime.store import read_text

_GLOBAL = ("nfsmount_global_options", "")
_HEADING = re.compile(r'\[\s*(\w+)\s*"?(.*?)"?\s*\]')
_SIZE = re.compile(r"([0-9]+)([kmg])")
_ALIASES = {"defaultproto": "proto", "defaultvers": "vers"}
_NOT_OPTIONS = ("background", "foreground", "include")

Sections = Mapping[tuple[str, str], Mapping[str, str]]


def read(root: Path) -> Sections:
    files = [root / "etc/nfsmount.conf", *sorted((root / "etc/nfsmount.conf.d").glob("*.conf"))]
    return parse("\n".join(map(read_text, files)))


def parse(text: str) -> Sections:
    sections: dict[tuple[str, str], dict[str, str]] = {}
    section: dict[str, str] = {}
    for line in (re.sub(r"(^|\s)[#;].*", "", line).strip() for line in text.splitlines()):
        name, equals, value = line.partition("=")
        if heading := _HEADING.match(line):
            section = sections.setdefault((heading[1].lower(), heading[2].lower()), {})
        elif equals:
            section[name.strip().lower()] = value.strip().strip("\"'")
    return {heading: section for heading, section in sections.items() if section}


def defaults(sections: Sections, volume: Volume) -> tuple[str, ...]:
    """The volume's own options win, then its mountpoint's, its server's, and the global ones."""
    chosen = {options.key(option): "" for option in (volume.mode, *volume.options)}
    server = ("server", volume.listed_host or volume.host)
    for heading in (("mountpoint", volume.mountpoint.lower()), server, _GLOBAL):
        for option in _options(sections.get(heading, {}), heading == _GLOBAL):
            chosen.setdefault(options.key(option), option)
    return tuple(filter(None, chosen.values()))


def _options(section: Mapping[str, str], is_global: bool) -> Iterator[str]:
    for name, value in sorted(section.items(), key=lambda setting: setting[0] in _ALIASES):
        # Such a default is only where negotiation starts, and mount.nfs reads this section too.
        if name in _NOT_OPTIONS or (is_global and name in _ALIASES and value != "3"):
            continue
        if size := _SIZE.fullmatch(value.lower()):
            value = str(int(size[1]) << {"k": 10, "m": 20, "g": 30}[size[2]])
        flags = {"true": name, "false": name[2:] if name.startswith("no") else f"no{name}"}
        word = flags.get(value.lower(), f"{_ALIASES.get(name, name)}={value}")
        with suppress(InputError):
            yield from options.parse(word, trusted=True) if word != "nosloppy" else ()
