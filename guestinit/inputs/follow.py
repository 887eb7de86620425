"""The settings under `[follow]`."""

from collections.abc import Iterator, Mapping

from guestinit.inputs import values
from guestinit.inputs.text import InputError, about, quote
from guestinit.model import is_address


def patterns(value: object) -> tuple[str, ...]:
    found = [values.string(each) for each in (value if isinstance(value, list) else [value])]
    for pattern in found:
        if not pattern.startswith(("/", "*")):
            raise InputError(f"{quote(pattern)} is not an absolute path")
    return tuple(pattern.rstrip("/") or "/" for pattern in found)


def names(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError('must be a section, with lines such as "192.0.2.10" = "nas.example.test"')
    found: dict[str, str] = {}
    for written, name in _joined(value):
        address = values.address(written)
        with about(f"{quote(address)} "):
            if is_address(host := values.host(name)):
                raise InputError(f"needs a name, and {quote(name)} is an address")
            if found.setdefault(address, host) != host:
                raise InputError(f"is given twice, as {found[address]} and {host}")
    return found


def _joined(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """To TOML, an address without quotes is four tables, one within the other."""
    for part, value in table.items():
        if isinstance(value, dict):
            yield from _joined(value, f"{prefix}{part}.")
        else:
            yield prefix + part, value
