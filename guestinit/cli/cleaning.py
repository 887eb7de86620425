"""The `clean` command."""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from guestinit import brands
from guestinit.agent import control
from guestinit.brands.base import Brand
from guestinit.cli import output
from guestinit.cli.common import load
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.inputs import overrides
from guestinit.inputs.overrides import Overrides
from guestinit.model import ancestors
from guestinit.runtime.store import Store
from guestinit.status import published
from guestinit.status.events import FILES as EVENT_FILES
from guestinit.volumes import mountpoints
from guestinit.volumes.identities import Identities

# How every file of a Store begins. Its folder may be shared, so nothing else is removed.
_OURS = re.compile(rb'\{"format": \d+, "owner": ')


@click.command()
@click.option(
    "--overrides",
    "everything",
    is_flag=True,
    help="Remove pins, pauses and attached addresses too.",
)
def clean(everything: bool) -> None:
    """Remove identity, cache and history, for an image.

    The daemon must be stopped. Mounts and configuration are left as they are. In a native zone,
    the platform's lines in vfstab are turned back on.

    \b
    Example:
      guestinit shutdown; guestinit clean
    """
    config = load("clean")
    lock = control.lock(config.run_dir)
    if not lock.hold():
        raise GuestinitError(
            "guestinit is running, and would write its files again; "
            "stop its service or run `guestinit shutdown` first"
        )
    brand = brands.load(config)
    brand.uninstall()
    for leftover in brand.leftovers():
        output.note(leftover)
    _release_mountpoints(config, brand)
    asked = overrides.location(config.path)
    doomed = [*_own_files(config, brand), config.run_dir / published.FILE, config.metrics_file]
    for path in filter(None, [*doomed, asked if everything else None]):
        if path.is_file():
            path.unlink()
            output.say(f"Removed {path}")
    if not everything and (config.overrides_error or overrides.read(config.path) != Overrides()):
        output.note(f"{asked} holds pins, pauses or addresses; --overrides removes them too.")
    output.say("Ready for an image to be captured.")


def _release_mountpoints(config: Config, brand: Brand) -> None:
    """Once the record of a sealed directory has gone, nothing would ever unseal it."""
    table = brand.observe()
    mounted = {mount.mountpoint for mount in table.nfs}
    for path, made in Identities(config, brand.machine()).directories.items():
        if path in mounted:
            output.note(f"{path} is still mounted, so the directory beneath it stays sealed.")
        elif path not in table.others and mounted.isdisjoint(ancestors(path)):
            mountpoints.release(brand, path, made)


def _own_files(config: Config, brand: Brand) -> Iterator[Path]:
    # Notes on this boot's mounts are needed to unmount them, and count for no other boot.
    notes = Store(config.run_dir, brand.machine().boot)
    for path in sorted({*config.state_dir.glob("*"), *config.run_dir.glob("*")}):
        if path.is_file() and not path.is_symlink() and not notes.read(path.name, dict):
            with path.open("rb") as file:
                if path.name in EVENT_FILES or _OURS.match(file.read(64)):
                    yield path
