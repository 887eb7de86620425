"""The configuration file, its conf.d, and the operator's overrides, as one Config."""

import os
from collections.abc import Iterator, Mapping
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
from guestinit.inputs import endpoints, follow, overrides, text, toml, values, volumes
from guestinit.inputs.text import InputError, quote
from guestinit.runtime.terminal import printable


def _path(value: object) -> Path:
    if not values.string(value).isprintable():
        raise InputError(f"{quote(value)} holds a control character")
    return Path(values.string(value))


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
    "follow.exclude": follow.patterns,
    "follow.names": follow.names,
}
_SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}
_LISTS = {"volume": text.MOST_ENTRIES, "address": 32}


def locate(path: Optional[Path]) -> Path:
    return Path(path or os.environ.get("GUESTINIT_CONFIG") or DEFAULT_PATH).absolute()


def load(path: Optional[Path] = None) -> Config:
    """Later files win, setting by setting. Raises ConfigError."""
    path = locate(path)
    found: dict[str, Any] = {}
    lists: dict[str, list[Entry]] = {name: [] for name in _LISTS}
    for file in _files(path):
        try:
            for name, value in _flatten(toml.parse(text.read(file))):
                if name in lists:
                    _extend(lists[name], name, value, file)
                else:
                    found[name] = _setting(name, value, file)
        except OSError as error:
            raise ConfigError(printable(f"cannot read {file}: {error.strerror}")) from None
        except InputError as error:
            raise ConfigError(printable(f"{file}: {error}")) from None
    return _with_overrides(_assemble(path, found, lists))


def _files(path: Path) -> list[Path]:
    folder = path.parent / "conf.d"
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        names = []
    except OSError as error:
        raise ConfigError(printable(f"cannot read {folder}: {error.strerror}")) from None
    extras = [folder / name for name in names if name.endswith(".toml") and name[0] != "."]
    return extras if path == DEFAULT_PATH and not os.path.lexists(path) else [path, *extras]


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


def _assemble(path: Path, found: Mapping[str, Any], lists: Mapping[str, list[Entry]]) -> Config:
    def section(name: str) -> dict[str, Any]:
        parts = ((*key.rpartition("."), value) for key, value in found.items())
        return {key: value for heading, _, key, value in parts if heading == name}

    cloudapi = section("cloudapi")
    missing = [key for key in ("url", "account", "key") if key not in cloudapi]
    if cloudapi and missing:
        raise ConfigError(printable(f"{path}: [cloudapi] also needs {' and '.join(missing)}"))
    return Config(
        path=path,
        metadata=MetadataSettings(**section("metadata")),
        dns=DnsSettings(**section("dns")),
        cloudapi=CloudApiSettings(**cloudapi) if cloudapi else None,
        metrics_file=found.get("metrics.file"),
        addresses_enabled=found.get("addresses.enabled", False),
        volumes=tuple(lists["volume"]),
        addresses=tuple(lists["address"]),
        follow=FollowSettings(**section("follow")),
        **section(""),
    )


def _with_overrides(config: Config) -> Config:
    file = overrides.location(config.path)
    try:
        asked = overrides.read(config.path)
    except (InputError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        if copy := overrides.last_good(config):
            message = (
                f"{file} is unusable: {cause}. Its last good copy is in force. Mend it, or let the "
                "next command that changes it start from that copy"
            )
        else:
            message = (
                f"the pins, pauses and addresses in {file} are unknown: {cause}. "
                "Mend it, or start afresh with `guestinit resume`"
            )
        asked = copy or overrides.UNKNOWN
        config = config._replace(overrides_error=printable(message))
    attached = (Entry(f"{file}:addresses[{i}]", fields) for i, fields in enumerate(asked.addresses))
    return config._replace(
        pins=asked.pins, paused=asked.paused, addresses=(*config.addresses, *attached)
    )
