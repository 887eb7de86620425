"""TOML files, within the same limits as metadata."""

import re
import sys
from itertools import accumulate
from typing import Any

from guestinit.inputs.text import MOST_DEPTH, InputError
from guestinit.runtime.terminal import printable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_STRING_OR_COMMENT = re.compile(
    r'(?s:""".*?(?:"{3,5}|\Z)' r"|'''.*?(?:'{3,5}|\Z))" r'|"[^"\n]*"?' r"|'[^'\n]*'?|#.*"
)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[^.=,\n]*){{{MOST_DEPTH}}}")


def parse(text: str) -> dict[str, Any]:
    # The parser recurses into brackets, and needs quadratic memory for a dotted key.
    bare = _STRING_OR_COMMENT.sub("", text.replace("\\\\", "").replace('\\"', ""))
    depths = accumulate(1 if c in "[{" else -1 for c in bare if c in "[]{}")
    if any(depth > MOST_DEPTH for depth in depths) or _LONG_DOTTED_KEY.search(bare):
        raise InputError(f"nested deeper than the limit of {MOST_DEPTH}")
    if re.search(r"\w{200}", bare):
        raise InputError("a name or number is longer than the limit of 200 characters")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {printable(str(error)[:200])}{_hint(bare)}") from None


def _hint(bare: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d]", bare):
        return '; use straight quotes (")'
    if "\xa0" in bare:
        return "; replace the no-break spaces with plain ones"
    if len(re.findall(r"(?m)^\[volume\]", bare)) > 1:
        return "; each volume begins with [[volume]]"
    if re.search(r"= *(?!true|false)[A-Za-z/]", bare):
        return "; text goes in quotes"
    return ""
