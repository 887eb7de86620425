"""CloudAPI as the last source of addresses, asked only while a volume is in trouble."""

from typing import Optional

from guestinit.config import CloudApiSettings, Config
from guestinit.model import Candidate, Candidates, Machine, Volume
from guestinit.runtime import child
from guestinit.runtime.jobs import Jobs
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.feed import Feed
from guestinit.sources.record import Record
from guestinit.sources.schedule import cloudapi_pace

# TLS and cryptography would double the daemon's size.
_CLIENT = "guestinit.sources.cloudapi.client:list_volumes"
_TIMEOUT = 30  # for the request, and for starting Python


class CloudApiFeed(Feed):
    def __init__(
        self, settings: CloudApiSettings, config: Config, machine: Machine, jobs: Jobs
    ) -> None:
        limit = Limit(settings.burst, settings.refill)
        pace = cloudapi_pace(settings, config.metadata.interval)
        super().__init__("cloudapi", limit, pace, config, machine, jobs)
        self.names: list[str] = []  # the account's other volumes are not kept
        self._settings = settings

    def read(self, earlier: Record, purpose: Purpose) -> Record:
        self.pay(purpose)
        names = self.names
        places = child.call_fresh("asking CloudAPI", _TIMEOUT, _CLIENT, self._settings)
        listed = {name: " ".join(place) for name, place in places.items()}
        # A volume whose server is stopped drops out of the list, so its last address stays.
        known = {**earlier.values, **listed}
        return Record(
            {name: place for name, place in known.items() if name in names},
            {name: "CloudAPI does not list it as ready" for name in names if name not in listed},
        )

    def candidates(self, volume: Volume, in_trouble: bool = False) -> Candidates:
        record = self.record
        address, _, export = record.values.get(volume.name, "").partition(" ")
        note: Optional[str] = record.error or record.faults.get(volume.name)
        if address and export != volume.export:
            address, note = "", f"CloudAPI's volume of this name has another export, {export}"
        return Candidates(
            (Candidate(address, "cloudapi", live=False),) if address else (),
            pending=in_trouble and self.running and record.attempt is None,
            notes=(note,) if note else (),
        )
