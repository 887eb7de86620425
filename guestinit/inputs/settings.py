"""The configuration file, its conf.d, and the operator's overrides, as one Config."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Callable, Optional

from guestinit.config import (
    DEFAULT_PATH,
    CloudApiSettings,
    Config,
    DnsSettings,
    Entry,
    FollowSettings,
    MetadataSettings,
)
from guestinit.errors import ConfigError
from guestinit.inputs import endpoints, overrides, text, values, volumes
from guestinit.inputs.text import InputError, quote
from guestinit.model import is_address
from guestinit.runtime.terminal import printable


def _path(value: object) -> Path:
    if not values.string(value).isprintable():
        raise InputError(f"{quote(value)} holds a control character")
    return Path(values.string(value))


def _patterns(value: object) -> tuple[str, ...]:
    found = [values.string(each) for each in (value if isinstance(value, list) else [value])]
    for pattern in found:
        if not pattern.startswith(("/", "*")):
            raise InputError(f"{quote(pattern)} is not an absolute path")
    return tuple(pattern.rstrip("/") or "/" for pattern in found)


def _names(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError('must be a section, with lines such as "192.0.2.10" = "nas.example.test"')
    found: dict[str, str] = {}
    for written, name in _joined(value):
        address = values.address(written)
        with text.about(f"{quote(address)} "):
            if is_address(host := values.host(name)):
                raise InputError(f"needs a name, and {quote(name)} is an address")
            if found.setdefault(address, host) != host:
                raise InputError(f"is given twice, as {found[address]} and {host}")
    return found


def _forward(value: object) -> dict[str, str]:
    found = _names(value)
    for address in found:
        if ip_address(address).is_loopback:
            raise InputError(f"{quote(address)} is this guest's own, and cannot be forwarded")
    return found


def _joined(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """To TOML, an address without quotes is four tables, one within the other."""
    for part, value in table.items():
        if isinstance(value, dict):
            yield from _joined(value, f"{prefix}{part}.")
        else:
            yield prefix + part, value


_STRATEGIES = ("auto", "repoint", "redirect", "remount", "relay")

SETTINGS: dict[str, Callable[[object], object]] = {
    "brand": lambda value: values.choice(value, ("auto", "kvm", "lx", "smartos")),
    "state_dir": _path,
    "run_dir": _path,
    "strategy": lambda value: values.choice(value, _STRATEGIES),
    "on_stale": volumes.on_stale,
    "fence": values.boolean,
    "metadata.transport": endpoints.transport,
    "metadata.interval": values.period,
    "metadata.burst": values.count,
    "metadata.refill": values.period,
    "dns.nameservers": endpoints.nameservers,
    "dns.cns_zone": values.domain,
    "dns.hosts_file": _path,
    "dns.resolv_conf": _path,
    "dns.authoritative": values.boolean,
    "cloudapi.url": endpoints.url,
    "cloudapi.account": values.string,
    "cloudapi.key": _path,
    "cloudapi.user": values.string,
    "cloudapi.ca_file": _path,
    "cloudapi.burst": values.count,
    "cloudapi.refill": values.period,
    "addresses.enabled": values.boolean,
    "metrics.file": _path,
    "follow.enabled": values.boolean,
    "follow.exclude": _patterns,
    "follow.names": _names,
    "follow.forward": _forward,
}
_SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}
_LISTS = {"volume": text.MOST_ENTRIES, "address": 32}


def load(path: Optional[Path] = None) -> Config:
    """Later files win, setting by setting and forward by forward. Raises ConfigError."""
    path = Path(path or os.environ.get("GUESTINIT_CONFIG") or DEFAULT_PATH).absolute()
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    lists: dict[str, list[Entry]] = {name: [] for name in _LISTS}
    for file in _files(path):
        with text.reading(file):
            for name, value in _flatten(text.load_toml(text.read(file))):
                if name in lists:
                    _extend(lists[name], name, value, file)
                elif name == "follow.forward":
                    sections["follow"].setdefault("forward", {}).update(_setting(name, value, file))
                else:
                    section, _, key = name.rpartition(".")
                    sections[section][key] = _setting(name, value, file)
    cloudapi = sections["cloudapi"]
    missing = [key for key in ("url", "account", "key") if key not in cloudapi]
    if cloudapi and missing:
        raise ConfigError(printable(f"{path}: [cloudapi] also needs {' and '.join(missing)}"))
    config = Config(
        path=path,
        metadata=MetadataSettings(**sections["metadata"]),
        dns=DnsSettings(**sections["dns"]),
        cloudapi=CloudApiSettings(**cloudapi) if cloudapi else None,
        metrics_file=sections["metrics"].get("file"),
        addresses_enabled=sections["addresses"].get("enabled", False),
        volumes=tuple(lists["volume"]),
        addresses=tuple(lists["address"]),
        follow=FollowSettings(**sections["follow"]),
        **sections[""],
    )
    return overrides.applied(config)


def _files(path: Path) -> list[Path]:
    files = [path] if path != DEFAULT_PATH or os.path.lexists(path) else []
    folder = path.parent / "conf.d"
    # A glob would take a folder that cannot be read for an empty one.
    with text.reading(folder), suppress(FileNotFoundError, NotADirectoryError):
        files += sorted(file for file in folder.iterdir() if file.match("[!.]*.toml"))
    return files


def _flatten(document: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in _fold(document).items():
        if name not in _SECTIONS:
            yield name, value
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in _fold(value).items())
        else:
            hint = ", and each address goes under [[address]]" if name == "addresses" else ""
            raise InputError(f"{name} must be one section, headed [{name}]{hint}")


def _fold(table: Mapping[str, object]) -> dict[str, object]:
    return text.fold((name.replace("-", "_"), value) for name, value in table.items())


def _setting(name: str, value: object, file: Path) -> object:
    if name not in SETTINGS:
        raise InputError(f"unknown setting {quote(name)}{_meant(name)}")
    with text.about(f"{name} "):
        parsed = SETTINGS[name](value)
    return file.parent / parsed if isinstance(parsed, Path) else parsed


def _meant(name: str) -> str:
    section, _, key = name.rpartition(".")
    siblings = [known for known in SETTINGS if known.rpartition(".")[0] == section]
    here = [known.rpartition(".")[2] for known in siblings]
    return _home(key) or values.suggestion(key, here if section else [*here, *_SECTIONS, *_LISTS])


def _home(key: str) -> str:
    """A setting under the wrong heading is the easiest slip to make in TOML."""
    for known in SETTINGS:
        section, _, name = known.rpartition(".")
        if name == key:
            return f"; {key} belongs " + (
                f"under [{section}]" if section else "above every [section]"
            )
    return f"; {key} belongs under [[volume]]" if key in volumes.FIELDS else ""


def _extend(entries: list[Entry], name: str, value: object, file: Path) -> None:
    tables = [value] if isinstance(value, dict) else value
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"each {name} must be a table, headed [[{name}]]")
    if len(entries) + len(tables) > _LISTS[name]:
        raise InputError(f"more [[{name}]] entries than the limit of {_LISTS[name]:,}")
    for index, table in enumerate(tables):
        fields = text.fold(table.items())
        for key in map(volumes.field_name, fields) if name == "volume" else ():
            _refuse_slip(key, f"{name}[{index}]")
        entries.append(Entry(printable(f"{file}:{name}[{index}]"), fields))


def _refuse_slip(key: str, subject: str) -> None:
    """As in metadata, a volume may carry fields of its owner's, unless one looks like a slip."""
    if key not in volumes.FIELDS:
        near = values.nearest(key, volumes.FIELDS, 0.75)
        if near or key in SETTINGS:
            hint = f"; did you mean {near}?" if near else _home(key)
            raise InputError(f"{subject}: unknown field {quote(key)}{hint}")
