"""VOLAPI's ListVolumes, after sdc-volapi's lib/endpoints/volumes.js and lib/models/volumes.js.

Like the original it has no authentication, no throttle and no paging.
"""

import re
import uuid

from tests.standins.http_service import Reply, Service, refusal

FILTERS = {"name", "owner_uuid", "refs", "size", "state", "type"}
NAME = r"[a-zA-Z0-9][a-zA-Z0-9_.-]+"
MORAY_LIMIT = 1000  # VOLAPI gives its database no limit, so the default one applies


class Volapi(Service):
    def __init__(self, **where):
        super().__init__(**where)
        self.volumes = []

    def add_volume(self, owner, name, filesystem_path, refs=(), state="ready"):
        """Returns the volume's object. Change its `filesystem_path` to move it."""
        volume = {
            "uuid": str(uuid.uuid4()),
            "vm_uuid": str(uuid.uuid4()),
            "owner_uuid": owner,
            "name": name,
            "type": "tritonnfs",
            "size": 10240,
            "state": state,
            **({"filesystem_path": filesystem_path} if filesystem_path else {}),
            **({"refs": list(refs)} if refs else {}),
        }
        self.volumes.append(volume)
        return volume

    def answer(self, request):
        if (request.method, request.segments) != ("GET", ["volumes"]):
            return refusal(404, "ResourceNotFound", f"{request.target} does not exist")
        filters = request.query
        if set(filters) - FILTERS or not re.fullmatch(NAME, filters.get("name", "any")):
            return refusal(409, "ValidationError", "invalid parameter")
        found = [
            volume
            for volume in self.volumes
            if all(
                value in volume.get(name, ()) if name == "refs" else str(volume[name]) == value
                for name, value in filters.items()
            )
        ]
        return Reply(200, found[:MORAY_LIMIT])
