"""`guestinit operator`: commands for the admin network."""

import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Callable, Optional

import click

from guestinit.cli import common, output
from guestinit.cli.common import F
from guestinit.errors import GuestinitError
from guestinit.inputs import endpoints, values
from guestinit.inputs.text import InputError
from guestinit.operator.service import serve
from guestinit.operator.sync import Options, Report, sync
from guestinit.runtime import logs
from guestinit.runtime.terminal import is_terminal


def _interval(value: object) -> float:
    seconds = values.duration(value)
    if seconds < 1:
        raise InputError("must be at least 1 second")
    return seconds


def _option(
    name: str, metavar: str, parse: Callable[[object], object], **more: Any
) -> Callable[[F], F]:
    return click.option(name, metavar=metavar, type=common.typed(parse), **more)


def _service_option(service: str) -> Callable[[F], F]:
    return _option(
        f"--{service.lower()}",
        "URL",
        endpoints.url,
        required=True,
        envvar=f"GUESTINIT_{service}_URL",
        show_envvar=True,
        help=f"Where {service} is.",
    )


@click.group("operator")
def command() -> None:
    """Commands for Triton's admin network, not for a guest.

    \b
    Example:
      guestinit operator sync --dry-run \\
        --volapi http://volapi.dc1.example.test \\
        --vmapi http://vmapi.dc1.example.test
    """


@command.command("sync")
@_service_option("VOLAPI")
@_service_option("VMAPI")
@click.option("--dry-run", is_flag=True, help="Show what is out of date, and write nothing.")
@_option("--vm", "UUID", lambda value: str(click.UUID(values.string(value))), help="Only this VM.")
@_option("--interval", "SECONDS", _interval, help="Keep running, with this long between passes.")
@click.option(
    "--owner-key",
    is_flag=True,
    help="Also update literal addresses in guestinit:volumes, which KVM and bhyve guests use.",
)
@click.option(
    "--accept-replaced",
    is_flag=True,
    help="Also follow a name that now belongs to another volume, with other data.",
)
@_option("--rate", "N", values.count, help="At most this many requests a second. Default: 10.")
@_option("--parallel", "N", values.count, help="Guests to update at once. Default: 4.")
@_option("--job-timeout", "SECONDS", values.period, help="How long a job may take. Default: 330.")
@common.json_option
def sync_command(interval: Optional[float], as_json: bool, **given: Any) -> None:
    """Bring guests' volume metadata in line with VOLAPI.

    Exits 0 when every guest is up to date, 1 when the pass could not finish, and 3 when a guest
    needs attention or a dry run found one out of date. It is safe to interrupt and to repeat.

    \b
    Examples:
      export GUESTINIT_VOLAPI_URL=http://volapi.dc1.example.test
      export GUESTINIT_VMAPI_URL=http://vmapi.dc1.example.test
      guestinit operator sync --dry-run
      guestinit operator sync --vm 5f0c6f0e-8d3a-4c55-9d0b-0c2f6a1e7b44
      guestinit operator sync --owner-key --interval 60
    """
    options = Options(**{name: value for name, value in given.items() if value is not None})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if interval:
        _serve(options, interval, as_json)
    else:
        _once(options, as_json)


def _once(options: Options, as_json: bool) -> None:
    report = Report()
    try:
        sync(options, report, progress=_progress)
    except KeyboardInterrupt:
        report.error = "interrupted"
        output.note("Interrupted. Submitted jobs go on; run it again to do the rest.")
        raise
    finally:
        if as_json:
            output.emit_json(report.document())
        elif report.checked or report.problems or not report.error:
            output.say(*_lines(report))
    if report.error:
        raise GuestinitError(report.error)
    output.exit_if_unwell(report.needs_attention)


def _serve(options: Options, interval: float, as_json: bool) -> None:
    def on_pass(report: Report) -> None:
        if as_json:
            output.emit_json(report.document(), one_line=True)

    logs.setup(daemon=True)
    with suppress(KeyboardInterrupt):
        serve(options, interval, on_pass)


def _progress(items: Iterable[Any], label: str, length: Optional[int]) -> Iterator[Any]:
    if not is_terminal(sys.stderr):
        yield from items
        return
    with click.progressbar(items, length, label, show_pos=True, file=sys.stderr) as bar:
        yield from bar


def _lines(report: Report) -> Iterator[str]:
    for update in report.updates:
        yield f"{update.vm} {update.state}" + (f": {update.reason}" if update.reason else "")
        yield from (f"  {change}" for change in update.changes)
    yield from (f"{problem.subject}: {problem.message}" for problem in report.problems)
    counts = Counter(update.state for update in report.updates)
    outcome = ", ".join(f"{count} {state}" for state, count in counts.items())
    yield (
        f"Guests: {report.checked} checked, {outcome or 'none to update'}."
        + (f" Problems: {len(report.problems)}." if report.problems else "")
        + (" Dry run: nothing was written." if report.dry_run else "")
    )
