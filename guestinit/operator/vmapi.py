"""Guests, their metadata and their jobs, through VMAPI."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Optional, Union

from guestinit.model import OWNER_KEY, PLATFORM_KEYS, Problem
from guestinit.operator.client import Client
from guestinit.runtime.web import TooLargeError

PAGE = 100  # as many UUIDs as fit a request line with room to spare
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_STORES = {**dict.fromkeys(PLATFORM_KEYS, "internal_metadata"), OWNER_KEY: "customer_metadata"}


class Guest(NamedTuple):
    uuid: str
    owner: str
    state: str
    lists: Mapping[str, object]  # the volume keys that it has, and no other metadata


class Vmapi:
    def __init__(self, client: Client, owner_key: bool) -> None:
        """Customer metadata is neither read nor written unless `owner_key` is set."""
        self._client = client
        self._keys = (*PLATFORM_KEYS, OWNER_KEY) if owner_key else PLATFORM_KEYS
        stores = sorted({_STORES[key] for key in self._keys})
        self._fields = ",".join(["uuid", "owner_uuid", "state", *stores])

    def guest(self, uuid: str) -> Guest:
        return self._guest(self._client.get(f"/vms/{uuid}", fields=self._fields))

    def guests(self, uuids: Optional[set[str]]) -> Iterator[Union[Guest, Problem]]:
        """Those of these VMs that still exist, or every VM."""
        if uuids is not None:
            wanted = sorted(filter(UUID.fullmatch, uuids))
            for start in range(0, len(wanted), PAGE):
                yield from self._page(uuids=",".join(wanted[start : start + PAGE])).values()
            return
        # A marker, unlike an offset, skips nobody when VMs come and go between pages.
        marker: dict[str, str] = {}
        seen: set[str] = set()
        while page := self._page(**marker):
            last = list(page)[-1]
            if last in seen:
                raise self._client.malformed("the list of VMs repeats itself")
            seen.add(last)
            yield from page.values()
            marker = {"marker": json.dumps({"uuid": last})}

    def merge(self, uuid: str, texts: Mapping[str, str]) -> str:
        """Sets keys of one store, and returns the job. PUT would delete all the other keys."""
        [store] = {_STORES[key] for key in texts}
        return self._uuid(self._client.call("POST", f"/vms/{uuid}/{store}", texts), "job_uuid")

    def unfinished_updates(self, uuid: str) -> list[str]:
        # In the order that a job passes through them, so that none slips between the two.
        return [
            self._uuid(job, "uuid")
            for state in ("queued", "running")
            for job in self._client.get_objects(f"/vms/{uuid}/jobs", task="update", execution=state)
        ]

    def job_result(self, uuid: str) -> Optional[str]:
        """None while it runs, then "succeeded" or what went wrong."""
        job = self._client.get(f"/jobs/{uuid}")
        if not isinstance(job, dict) or not isinstance(job.get("execution"), str):
            raise self._client.malformed(f"the reply for job {uuid} is not a job")
        if job["execution"] not in ("succeeded", "failed", "canceled"):
            return None
        return str(job["execution"]) + (_cause(job) if job["execution"] == "failed" else "")

    def _page(self, **query: str) -> dict[str, Union[Guest, Problem]]:
        def read(fields: str) -> list[dict[str, Any]]:
            return self._client.get_objects(
                "/vms", state="active", limit=PAGE, fields=fields, **query
            )

        try:
            return {guest.uuid: guest for guest in map(self._guest, read(self._fields))}
        except TooLargeError:
            # One tenant's huge metadata must not hide the rest of the page.
            uuids = [self._uuid(fields, "uuid") for fields in read("uuid")]
            return {uuid: self._guest_if_small(uuid) for uuid in uuids}

    def _guest_if_small(self, uuid: str) -> Union[Guest, Problem]:
        try:
            return self.guest(uuid)
        except TooLargeError:
            return Problem(uuid, "its metadata is larger than the limit of 16 MiB")

    def _guest(self, fields: Any) -> Guest:
        uuid, lists = self._uuid(fields, "uuid"), {}
        for key in self._keys:
            store = fields.get(_STORES[key])
            if isinstance(store, dict) and key in store:
                lists[key] = store[key]
        return Guest(uuid, str(fields.get("owner_uuid")), str(fields.get("state")), lists)

    def _uuid(self, fields: Any, name: str) -> str:
        value = fields.get(name) if isinstance(fields, dict) else None
        if not isinstance(value, str) or not UUID.fullmatch(value):
            raise self._client.malformed(f"the reply has no valid {name}")
        return value


def _cause(job: Any) -> str:
    try:
        error = next(step["error"] for step in job["chain_results"] if step["error"])
        return f": {error['message'] if isinstance(error, dict) else error}"[:300]
    except (LookupError, TypeError, StopIteration):
        return ""
