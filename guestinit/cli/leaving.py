"""The `leave` command."""

import click

from guestinit import brands
from guestinit.agent import control
from guestinit.cli import output
from guestinit.cli.common import load
from guestinit.errors import GuestinitError


@click.command()
def leave() -> None:
    """Let mounts do without guestinit, before it is removed.

    The packages call this, once the daemon has stopped. It takes mounts off their redirects where
    that costs them nothing, and unmounts none. It names the rest, and then exits 3.

    \b
    Example:
      guestinit leave
    """
    config = load("change mounts")
    lock = control.lock(config.run_dir)
    if not lock.hold():
        raise GuestinitError("guestinit is running; stop its service first")
    brand = brands.load(config)
    try:
        brand.end_redirects()
    except GuestinitError as error:
        output.note(str(error))
    leftovers = brand.leftovers()
    output.say(*leftovers)
    output.exit_if_unwell(leftovers)
