"""TOML files, within the same limits as metadata."""

import re
import sys
from typing import Any

from guestinit.inputs.text import InputError
from guestinit.runtime import nesting
from guestinit.runtime.terminal import printable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The parser's memory grows steeply with a dotted key or a number.
_ENDLESS_KEY = re.compile(r"""(?:\.[\w "'-]+){1000}""")
_ENDLESS_WORD = re.compile(r"\b\w{10001}")


def parse(text: str) -> dict[str, Any]:
    if _ENDLESS_WORD.search(text):
        raise InputError("a name or number is longer than the limit of 10,000 characters")
    try:
        if not _ENDLESS_KEY.search(text) and not nesting.is_too_deep(found := tomllib.loads(text)):
            return found
    except RecursionError:
        pass
    except ValueError as error:
        raise InputError(f"not valid TOML: {printable(str(error)[:200])}{_hint(text)}") from None
    raise InputError(nesting.TOO_DEEP)


def _hint(text: str) -> str:
    text = re.sub("#.*", "", text)
    if re.search("[\u2018\u2019\u201c\u201d]", text):
        return '; use straight quotes (")'
    if "\xa0" in text:
        return "; replace the no-break spaces with plain ones"
    if len(re.findall(r"(?m)^\[volume\]", text)) > 1:
        return "; each volume begins with [[volume]]"
    if re.search(r"= *(?!true|false)[A-Za-z/]", text):
        return "; text goes in quotes"
    return ""
