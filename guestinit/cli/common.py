"""Parameters and checks that several commands share."""

import os
import posixpath
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Optional, TypeVar

import click

from guestinit import brands, status
from guestinit.config import Config
from guestinit.errors import ConfigError, GuestinitError
from guestinit.inputs import settings, values, volumes
from guestinit.inputs.text import InputError, quote
from guestinit.model import LOCAL
from guestinit.status.documents import Status

F = TypeVar("F", bound=Callable[..., Any])
Places = dict[str, Optional[str]]  # each volume's mountpoint, by name

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def typed(parse: Callable[[object], object]) -> Callable[[object], object]:
    """A type for click that reads an argument as the same value is read in a file."""

    def convert(value: object) -> object:
        try:
            return parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def timeout_option(default: int) -> Callable[[F], F]:
    return click.option(
        "--timeout",
        type=typed(values.duration),
        default=default,
        metavar="SECONDS",
        help=f"Stop waiting after this long. Default: {default}.",
    )


def load(as_root_to: str = "") -> Config:
    """The configuration that the command line names."""
    config = settings.load(click.get_current_context().find_root().params["config"])
    if as_root_to:
        require_root(as_root_to)
    return config


def require_root(what: str) -> None:
    if os.geteuid() != 0:
        raise GuestinitError(f"only root may {what}; try again with sudo")


def places(config: Config, current: Status) -> Places:
    """The volumes that local files and the last pass know of. Makes no request."""
    local = volumes.merge([(LOCAL, config.volumes)], {})
    listed = {each.name: each.mountpoint for each in local.entries}
    return {**listed, **{volume["name"]: volume["mountpoint"] for volume in current["volumes"]}}


def name_at(config: Config, word: str, known: Places) -> str:
    """The name of the volume that has this mountpoint. Any other word is returned as it is."""
    if not word.startswith("/"):
        return word
    names = [name for name, path in known.items() if path == word]
    if not names:
        from guestinit.volumes.mountpoints import real_path

        real = real_path(word, brands.load(config).observe())
        names = [name for name, path in known.items() if path == real]
    if names[1:]:
        raise ConfigError(f"{quote(word)} is listed for {' and '.join(sorted(names))}; name one")
    return names[0] if names else word


def names_of(config: Config, words: Iterable[str], may_fetch: bool = False) -> list[str]:
    """With each mountpoint turned into its volume's name, and no name twice."""
    names = []
    for word in words:
        if word.startswith("/"):
            known = places(config, status.current(config))
            if may_fetch and name_at(config, word, known) == word:
                from guestinit.cli.driving import preview

                with preview(config) as agent:
                    known |= {each.name: each.mountpoint for each in agent.wanted.volumes}
            if (word := name_at(config, word, known)).startswith("/"):
                raise ConfigError(no_such_volume(word, ()))
        names.append(word)
    return [*dict.fromkeys(names)]


def no_such_volume(word: str, known: Sequence[str]) -> str:
    if word.startswith("/"):
        return f"no volume has the mountpoint {quote(word)}; `guestinit status` lists them"
    hint = values.suggestion(word, known) or "; `guestinit status` lists them"
    return f"no volume is named {word}{hint}"


def _name_or_mountpoint(value: object) -> str:
    if isinstance(value, str) and value.startswith("/"):
        path = "/" + value.lstrip("/")
        # Past a symlink, ".." does not lead where it seems to.
        return path if ".." in path.split("/") else posixpath.normpath(path)
    try:
        return values.volume_name(value)
    except InputError as error:
        raise InputError(f'{error}, or a mountpoint that begins with "/"') from None


def _complete_volume(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    try:
        config = settings.load(ctx.find_root().params.get("config"))
        known = places(config, status.current(config))
    except (GuestinitError, OSError):
        return []
    # A shell would run what metadata had put in a path, if it were offered unquoted.
    paths = (path for path in known.values() if path and shlex.quote(path) == path)
    words = paths if typed.startswith("/") else known
    return sorted({word for word in words if word.startswith(typed)})


_NAMES: dict[str, Any] = {"type": typed(_name_or_mountpoint), "shell_complete": _complete_volume}
volume_argument = click.argument("volume", **_NAMES)
volumes_argument = click.argument("volumes", nargs=-1, metavar="[VOLUME]...", **_NAMES)
address_argument = click.argument("address", type=typed(values.address))
