"""What one probe of one address finds once, for all the mounts that it asks about."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Optional

from guestinit.brands.base import Brand
from guestinit.model import Mount, Rescue
from guestinit.nfs import traces
from guestinit.nfs.dialect import Dialect
from guestinit.nfs.proof import Shown
from guestinit.nfs.remembered import Memory


class Memories:
    def __init__(self, brand: Brand, mounts: Sequence[Mount]) -> None:
        self.shown = Shown()
        self.writes = cache(partial(brand.insight.writes, mounts))
        self._brand = brand
        self._unchanged = cache(brand.insight.unchanged)
        self._has_forgotten = cache(brand.insight.has_forgotten)
        self._is_same: dict[tuple[str, int], bool] = {}

    def of(self, mount: Mount, rescue: Optional[Rescue]) -> Memory:
        """The kernel's, for a proof that has no notes, or late ones."""
        return Memory(
            recall=partial(self._brand.insight.recall, mount),
            is_same_server=partial(self._is_same_server, mount),
            is_same_disk=bool(rescue and rescue.is_same_disk),
            has_changed=mount.mountpoint not in self._unchanged(),
            has_forgotten=self._has_forgotten(),
            has_notes=not rescue,
        )

    def _is_same_server(self, mount: Mount, dialect: Dialect) -> bool:
        if (key := (mount.address, mount.version)) not in self._is_same:
            mounts, name = self._brand.observe().nfs, self._brand.insight.client_name
            self._is_same[key] = traces.is_same_server(dialect, mount.address, mounts, name)
        return self._is_same[key]
