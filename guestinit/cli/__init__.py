"""The `guestinit` command. A subcommand parses, calls and prints."""

import gc
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Optional

import click

from guestinit import __version__
from guestinit.cli import output
from guestinit.errors import ConfigError, GuestinitError, UnconfirmedError
from guestinit.inputs import text, values
from guestinit.runtime import logs

log = logging.getLogger(__name__)

# Each is loaded when it is run, so that `status` does not pay for the agent.
COMMANDS = {
    "status": "report:status",
    **{name: f"looking:{name}" for name in ("explain", "check", "plan")},
    **{name: f"watching:{name}" for name in ("wait", "events")},
    "doctor": "doctor:doctor",
    "move": "moving:move",
    "refresh": "passes:refresh",
    **{name: f"control:{name}" for name in ("pause", "resume", "pin", "unpin", "remount")},
    "address": "address:command",
    **{name: f"passes:{name}" for name in ("boot", "run", "relay", "shutdown")},
    "import-fstab": "looking:import_fstab",
    "clean": "cleaning:clean",
    "leave": "leaving:leave",
    "operator": "operator:command",
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)  # in the order of their use

    def get_command(self, ctx: click.Context, name: str) -> Optional[click.Command]:
        return pkgutil.resolve_name(f"{__name__}.{COMMANDS[name]}") if name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[Optional[str], Optional[click.Command], list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            hint = values.suggestion(args[0].lower(), COMMANDS)
            ctx.fail(f"No such command {text.quote(args[0])}{hint}")
        return super().resolve_command(ctx, args)


@click.group("guestinit", cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help="The configuration file. Default: $GUESTINIT_CONFIG, else /etc/guestinit/config.toml. "
    "Files in conf.d beside it are read too.",
)
@click.version_option(__version__, message="guestinit %(version)s")
def root(config: Optional[Path]) -> None:
    """Mount NFS volumes and follow them when their address changes.

    Wherever a command takes a VOLUME, give its name or its mountpoint.

    Exits 0 when all is well, 1 when the command could not do its job, 2 for bad usage or
    configuration, and 3 when it ran but a volume, address or source needs attention.

    \b
    Examples:
      guestinit status
      guestinit explain data
    """
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def main(args: Optional[Sequence[str]] = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.umask(0o022)  # whatever root's shell has, other users must be able to read the status
    logs.setup(daemon=False)
    sys.exit(_exit_code(args))


def _exit_code(args: Optional[Sequence[str]]) -> int:
    try:
        return int(root.main(args, prog_name="guestinit", standalone_mode=False) or output.OK)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return output.INTERRUPTED
    except GuestinitError as error:
        log.error("%s", error)
        if isinstance(error, UnconfirmedError):
            return output.ATTENTION
        return output.USAGE if isinstance(error, ConfigError) else output.FAILED
    except OSError as error:
        log.error("%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error)
        output.abandon()
    except Exception:
        log.exception("internal error (GUESTINIT_DEBUG=1 shows more)")
    return output.FAILED
