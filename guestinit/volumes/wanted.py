"""From the volumes that are listed to those that the planner is given."""

import os

from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.model import DETACHED, MountTable, Wanted
from guestinit.plan import others
from guestinit.volumes import mountpoints
from guestinit.volumes.claims import Claims


def complete(
    config: Config, brand: Brand, listed: Wanted, table: MountTable, claims: Claims
) -> Wanted:
    """With their real mountpoints and the system's default options, and then others' mounts."""
    wanted = mountpoints.resolve(listed, table, brand.displaced())
    ours = (volume._replace(defaults=brand.defaults(volume)) for volume in wanted.volumes)
    found = others.followed(config, wanted, table, claims.by_path)
    staging = str(brand.staging)  # in our namespace, or in one that /proc leads to
    theirs = (each for each in found if not os.path.dirname(each.mountpoint).endswith(staging))
    # A new version 4 mount would wait for a detached one's client, so that one's move comes first.
    volumes = sorted((*ours, *theirs), key=lambda each: not each.mountpoint.startswith(DETACHED))
    return wanted._replace(volumes=tuple(volumes))
