"""Results on stdout. Whatever passes through here cannot steer a terminal."""

import contextlib
import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Callable, Optional, TypeVar

import click

from guestinit.runtime.terminal import is_terminal, printable

Document = TypeVar("Document", bound=Mapping[str, object])

OK = 0
FAILED = 1
USAGE = 2
ATTENTION = 3
INTERRUPTED = 130

_WIDEST_COLUMN = 48  # one very long name must not push every row off the screen
_COLOURS = {
    **dict.fromkeys(("ok", "mounted", "attached"), "green"),
    **dict.fromkeys(("waiting", "moving", "unmounting", "paused", "degraded"), "yellow"),
    **dict.fromkeys(("attaching", "detaching", "warn"), "yellow"),
    **dict.fromkeys(("unreachable", "stale", "blocked", "invalid", "FAIL"), "red"),
}


def say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def note(text: str) -> None:
    """A remark that is not part of the result."""
    click.echo(printable(text), err=True)


def emit_json(document: Mapping[str, object], one_line: bool = False) -> None:
    click.echo(json.dumps(document, indent=None if one_line else 2))


def table(rows: Iterable[Sequence[object]], coloured: Optional[int] = None) -> None:
    """Aligned columns. The states in column `coloured` get their colour, on a terminal."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*cells)]
    paint = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    for row in cells:
        padded = [
            (click.style(cell, fg=_COLOURS.get(cell)) if paint and index == coloured else cell)
            + " " * (width - _width(cell))
            for index, (cell, width) in enumerate(zip(row, widths))
        ]
        click.echo("  ".join(padded).rstrip())


def present(document: Document, show: Callable[[Document], None], as_json: bool) -> None:
    if as_json:
        emit_json(document)
    else:
        show(document)


def exit_if_unwell(trouble: object) -> None:
    if trouble:
        raise click.exceptions.Exit(ATTENTION)


def abandon() -> None:
    """Drops output that cannot be written, which Python would otherwise try again at exit."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _width(text: str) -> int:
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)
