"""The `doctor` command."""

import click

from guestinit.cli import output, progress
from guestinit.cli.common import Load, json_option


@click.command()
@json_option
@click.pass_obj
def doctor(load: Load, as_json: bool) -> None:
    """Check everything that mounting and moving depend on.

    Checks tools, kernel support, init wiring, metadata, DNS and each volume's server, and names the
    fix for each failure. A warning has a fix too, and leaves the exit code alone. Changes nothing.

    \b
    Example:
      guestinit doctor
    """
    from guestinit.cli.diagnosis import examine

    config = load()
    with progress.shown("checking"):
        checks = examine(config)
    failures = [check for check in checks if not check.ok]
    if as_json:
        health = "degraded" if failures else "ok"
        listed = [check._asdict() for check in checks]
        output.emit_json({"format": 1, "health": health, "checks": listed})
    else:
        marks = ["warn" if c.warning else "ok" if c.ok else "FAIL" for c in checks]
        output.table([(mark, c.name, c.detail) for mark, c in zip(marks, checks)], coloured=0)
        if to_fix := [*failures, *(check for check in checks if check.warning)]:
            output.say("", "To fix:", *(f"  {c.name}: {c.fix or c.detail}" for c in to_fix))
    if failures:
        click.get_current_context().exit(output.ATTENTION)
