"""What VOLAPI says of the volumes, read once in a pass."""

from functools import cache
from typing import Any, NamedTuple, Optional

from guestinit.inputs.paths import place
from guestinit.operator.client import Client
from guestinit.runtime.web import TooLargeError, WebError

# VOLAPI has no paging, and its database stops at this many rows without saying so.
FULL_LIST = 1000


class Stored(NamedTuple):
    owner: str
    name: str
    state: str
    address: Optional[str]  # None while it has none
    export: str
    refs: frozenset[str]  # the VMs that were provisioned with it


_Index = dict[tuple[str, str], list[Stored]]


class Catalog:
    """Volumes by owner and name. A list that may be cut short is replaced by narrower ones."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._all: Optional[_Index] = None
        self._read_once = cache(self._read)

    def read_all(self) -> Optional[set[str]]:
        """The VMs that use a volume, or None if there are too many volumes to tell."""
        index, whole = self._read()
        if not whole:
            return None
        self._all = index
        return {vm for volumes in index.values() for volume in volumes for vm in volume.refs}

    def find(self, owner: str, name: str) -> list[Stored]:
        """There can be several: a name is free for reuse while its volume's server is stopped."""
        index = self._all
        if index is None:
            index, whole = self._read_once(owner_uuid=owner)
            if not whole:
                index, _ = self._read_once(owner_uuid=owner, name=name)
        return index.get((owner, name), [])

    def _read(self, **filters: str) -> tuple[_Index, bool]:
        """The volumes, and whether that is all of them."""
        try:
            listed = self._client.get_objects("/volumes", **filters)
        except WebError as error:
            # A tenant can cause either, with huge tags or a name that VOLAPI would not give out.
            if isinstance(error, TooLargeError) or (error.status == 409 and "name" in filters):
                return {}, False
            raise
        index: _Index = {}
        for fields in listed:
            if not all(isinstance(fields.get(name), str) for name in ("owner_uuid", "name")):
                raise self._client.malformed("a volume has no owner_uuid or no name")
            volume = _stored(fields)
            index.setdefault((volume.owner, volume.name), []).append(volume)
        return index, len(listed) < FULL_LIST


def _stored(fields: dict[str, Any]) -> Stored:
    address, export = place(fields.get("filesystem_path")) or (None, "")
    refs = fields.get("refs")
    users = frozenset(map(str, refs if isinstance(refs, list) else ()))
    state = str(fields.get("state"))
    return Stored(fields["owner_uuid"], fields["name"], state, address, export, users)
