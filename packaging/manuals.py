"""Writes man pages and shell completions from the commands themselves.

Usage: python packaging/manuals.py FOLDER

FOLDER is laid out as /usr/share is. Needs click-man, and guestinit on the module path.
"""

import inspect
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import get_completion_class
from click_man.man import ManPage

from guestinit import __version__
from guestinit.cli import root

COMPLETIONS = {
    "bash": "bash-completion/completions/guestinit",
    "zsh": "zsh/vendor-completions/_guestinit",
    "fish": "fish/vendor_completions.d/guestinit.fish",
}


def subcommands(ctx: click.Context) -> Iterator[click.Context]:
    if isinstance(ctx.command, click.Group):
        for name in ctx.command.list_commands(ctx):
            command = ctx.command.get_command(ctx, name)
            if command and not command.hidden:
                yield click.Context(command, parent=ctx, info_name=name)


def pages(ctx: click.Context) -> Iterator[tuple[str, str]]:
    """Each page's file name and text. click-man's own walk misses commands that load lazily."""
    command, name = ctx.command, ctx.command_path.replace(" ", "-")
    page = ManPage(ctx.command_path)
    page.version = __version__
    built = int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))
    page.date = time.strftime("%Y-%m-%d", time.gmtime(built))
    page.short_help = command.get_short_help_str(200)
    page.synopsis = " ".join(command.collect_usage_pieces(ctx))
    page.description = roff("\n\n".join(filter(None, (command.help, command.epilog))))
    records = (parameter.get_help_record(ctx) for parameter in command.params)
    page.options = [(record[0], roff(record[1])) for record in records if record]
    page.commands = [(c.info_name, c.command.get_short_help_str(200)) for c in subcommands(ctx)]
    yield f"{name}.1", str(page).replace(f"\\fB{ctx.command_path}-", f"\\fB{name}-")
    for child in subcommands(ctx):
        yield from pages(child)


def roff(text: str) -> str:
    """Help text as roff, with the paragraphs that click leaves unwrapped kept as they are."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text).replace("\\", r"\e").replace("-", r"\-").split("\n\n"):
        lines = [r"\&" + line for line in paragraph.strip("\b\n").split("\n")]
        paragraphs.append("\n".join([".nf", *lines, ".fi"] if "\b" in paragraph else lines))
    return "\n\n".join(paragraphs)


def files() -> Iterator[tuple[str, str]]:
    for name, page in pages(click.Context(root, info_name="guestinit")):
        yield f"man/man1/{name}", page
    for shell, path in COMPLETIONS.items():
        completion = get_completion_class(shell)
        assert completion is not None
        yield path, completion(root, {}, "guestinit", "_GUESTINIT_COMPLETE").source() + "\n"


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    for relative, content in files():
        target = Path(sys.argv[1], relative)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(content, encoding="utf-8")
