"""The `import-fstab` command."""

import sys
from pathlib import Path
from typing import Optional

import click

from guestinit.cli import output
from guestinit.errors import ConfigError
from guestinit.inputs import fstab, text


@click.command("import-fstab")
@click.argument(
    "file", required=False, type=click.Path(path_type=Path, readable=False, allow_dash=True)
)
def import_fstab(file: Optional[Path]) -> None:
    """Print [[volume]] entries for the NFS lines of an fstab.

    Reads FILE, or standard input for "-", or else /etc/fstab or /etc/vfstab, and changes nothing.
    Once the entries are in place, take those lines out of the file. Exits 3 if an NFS line could
    not be converted.

    \b
    Example:
      guestinit import-fstab > /etc/guestinit/conf.d/fstab.toml
    """
    if file is None:
        file = Path("/etc/vfstab" if Path("/etc/vfstab").exists() else "/etc/fstab")
    result = fstab.convert(_read(file))
    # TOML is UTF-8 whatever the locale says.
    click.echo(result.toml().encode(), nl=False)
    for remark in (*result.notes, *result.faults):
        output.note(f"{file}: {remark}")
    output.exit_if_unwell(result.faults)
    if not result.tables:
        output.note(f"{file}: no NFS line to import")


def _read(file: Path) -> str:
    try:
        if str(file) == "-":
            return text.decode(sys.stdin.buffer.read(text.MOST_BYTES + 1))
        return text.read(file)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except text.InputError as error:
        raise ConfigError(f"{file}: {error}") from None
