"""Parameters and checks that several commands share."""

import os
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import click

from guestinit import status
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs import settings, values, volumes
from guestinit.inputs.text import InputError
from guestinit.model import LOCAL

F = TypeVar("F", bound=Callable[..., Any])
Load = Callable[[], Config]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def checked(parse: Callable[[object], object]) -> Callable[..., object]:
    """A callback that reads an argument as the same value is read in a file."""

    def callback(ctx: click.Context, parameter: click.Parameter, value: object) -> object:
        try:
            if value is None:
                return None
            return tuple(map(parse, value)) if isinstance(value, tuple) else parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def timeout_option(default: int) -> Callable[[F], F]:
    return click.option(
        "--timeout",
        default=str(default),
        metavar="SECONDS",
        callback=checked(values.duration),
        help=f"Stop waiting after this long. Default: {default}.",
    )


def require_root(what: str) -> None:
    if os.geteuid() != 0:
        raise GuestinitError(f"only root may {what}; try again with sudo")


def known_volumes(config: Config) -> list[str]:
    """The names that local files and the last pass know of. Makes no request."""
    local = volumes.merge([(LOCAL, config.volumes)], {})
    names = {volume["name"] for volume in status.current(config)["volumes"]}
    names.update(volume.name for volume in local.volumes)
    names.update(volume.name for volume in local.invalid)
    return sorted(names)


def no_such_volume(name: str, known: Sequence[str]) -> str:
    hint = values.suggestion(name, known) or "; `guestinit status` lists them"
    return f"no volume is named {name}{hint}"


def _complete_volume(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    try:
        known = known_volumes(settings.load(ctx.find_root().params.get("config")))
    except (GuestinitError, OSError):
        return []
    return [name for name in known if name.startswith(typed)]


_NAMES: dict[str, Any] = {
    "callback": checked(values.volume_name),
    "shell_complete": _complete_volume,
}
volume_argument = click.argument("volume", **_NAMES)
volumes_argument = click.argument("volumes", nargs=-1, metavar="[VOLUME]...", **_NAMES)
