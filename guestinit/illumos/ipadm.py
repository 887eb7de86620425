"""Runs `ipadm` and its kin, and reads their parsable output."""

import re
from collections.abc import Iterator

from guestinit.errors import GuestinitError
from guestinit.runtime import child

_TIMEOUT = 10


def run(*argv: str) -> str:
    result = child.run(argv, _TIMEOUT, argv[0])
    if result.status:
        raise GuestinitError(" ".join(result.output.split()) or f"{argv[0]} failed")
    return result.output


def show(command: str, columns: str, program: str = "ipadm") -> Iterator[list[str]]:
    for line in run(program, command, "-p", "-o", columns).splitlines():
        fields = [re.sub(r"\\(.)", r"\1", field) for field in re.split(r"(?<!\\):", line)]
        if len(fields) == len(columns.split(",")):
            yield fields
