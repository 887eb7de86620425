"""Single values, as people type them. Errors read on from the name of the field."""

import ipaddress
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Optional

from guestinit.inputs.text import Clash, InputError, quote, trim

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,256}")
_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *(ms|s|m|h|)")
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS.update({"false": False, "no": False, "off": False, "0": False})
_YEAR = 365 * 86400


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> Optional[str]:
    import difflib  # only a mistake needs it

    return next(iter(difflib.get_close_matches(word[:64], list(known), 1, cutoff)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    near = nearest(word, known)
    return f"; did you mean {near}?" if near else ""


def string(value: object) -> str:
    if isinstance(value, Clash):
        raise InputError(f"is given twice, as {quote(value.first)} and {quote(value.second)}")
    if not isinstance(value, str):
        raise InputError(f"must be a string, not {quote(value)}")
    if not trim(value):
        raise InputError("is blank")
    return trim(value)


def choice(value: object, choices: Sequence[str]) -> str:
    word = string(value).lower()
    if word not in choices:
        raise InputError(f"{quote(value)} is not one of {', '.join(choices)}")
    return word


def boolean(value: object) -> bool:
    word = _scalar(value).lower()
    if word not in _TRUTHS:
        raise InputError(f"must be true or false, not {quote(value)}")
    return _TRUTHS[word]


def count(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(\.0)?", _scalar(value))
    if not match or int(match[1]) < 1:
        raise InputError(f"must be a whole number above 0, not {quote(value)}")
    return int(match[1])


def duration(value: object) -> float:
    """Seconds, from a number or from text such as "90s" or "5m"."""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        seconds = value
    else:
        match = _DURATION.fullmatch(_scalar(value).lower())
        seconds = float(match[1]) * _UNITS[match[2]] if match else math.nan
    if not 0 <= seconds <= _YEAR:
        raise InputError(f"must be a number of seconds, up to a year, not {quote(value)}")
    return seconds


def period(value: object) -> float:
    seconds = duration(value)
    if seconds < 0.001:
        raise InputError("must be more than 0 seconds")
    return seconds


def volume_name(value: object) -> str:
    name = string(value)
    if not _NAME.fullmatch(name):
        raise InputError(f'{quote(name)} must be 1 to 256 letters, digits, "_", "." and "-"')
    return name


def address(value: object) -> str:
    """A server's IP address in its canonical form."""
    text = string(value)
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text.removesuffix(".")
    if re.fullmatch(r"[0-9.]+", bare) and re.search(r"(^|\.)0[0-9]", bare):
        raise InputError(f"{quote(text)} has a leading zero, which some programs read as octal")
    try:
        parsed = ipaddress.ip_address(bare)
    except ValueError:
        raise InputError(f"{quote(text)} is not an IP address") from None
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    if "%" in bare or parsed.is_unspecified or parsed.is_multicast or bare == "255.255.255.255":
        raise InputError(f"{quote(text)} cannot be a server's address")
    return str(parsed)


def without_prefix(value: object) -> str:
    """What two spellings of a floating address have in common. An invalid one stays as it is."""
    try:
        return address(str(value).partition("/")[0])
    except InputError:
        return str(value)


def domain(value: object) -> str:
    name = string(value).lower().removesuffix(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, name.split("."))):
        raise InputError(f"{quote(value)} is not a DNS name")
    return name


def host(value: object) -> str:
    text = string(value)
    last = text.removesuffix(".").rpartition(".")[2]
    is_numeric = ":" in text or text.startswith("[") or re.fullmatch(r"[0-9]+|0[xX]\w*", last)
    return address(text) if is_numeric else domain(text)


def command(value: object) -> tuple[str, ...]:
    """An argument list. A string is split as a shell would, but no shell ever runs it."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        words = value
    elif isinstance(value, str):
        try:
            words = shlex.split(value)
        except ValueError as error:
            raise InputError(f"cannot be split into words: {str(error).lower()}") from None
        if {"&&", "||", "|", ";", ">", ">>", "<", "&"} & set(words):
            raise InputError('is not run by a shell; write ["sh", "-c", "..."] to use one')
    else:
        raise InputError(f"must be a command or a list of its words, not {quote(value)}")
    if any("\0" in word for word in words):
        raise InputError("holds a NUL character")
    return tuple(words)


def _scalar(value: object) -> str:
    return string(value) if isinstance(value, (str, Clash)) else quote(value)
