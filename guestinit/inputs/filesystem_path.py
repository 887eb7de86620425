"""A volume's `filesystem_path`, as VOLAPI and CloudAPI give it."""

from typing import Optional

from guestinit.inputs import paths, values
from guestinit.inputs.text import InputError
from guestinit.model import nfs_source


def place(filesystem_path: object) -> Optional[tuple[str, str]]:
    """The address and the export, or None for a volume that has none yet."""
    try:
        # Triton joins the two with a colon, and would put no brackets round an IPv6 address.
        host, _, export = values.string(filesystem_path).partition(":/")
        source = nfs_source(values.address(host), "/" + export)
        return paths.nfsvolume(source, trusted=False) if export else None
    except InputError:
        return None
