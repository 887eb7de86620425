"""Which metadata keys a fetch reads, and what it makes of them."""

import os
import time
from typing import Callable, Optional

from guestinit.config import Config
from guestinit.inputs import text
from guestinit.mdata.client import connect
from guestinit.mdata.protocol import MetadataError, RefusedError, TooLargeError
from guestinit.model import ADDRESSES_KEY, NICS_KEY, OWNER_KEY, PLATFORM_KEYS, Machine
from guestinit.runtime.jobs import Jobs
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.dns import cns
from guestinit.sources.feed import Feed, PutOffError
from guestinit.sources.record import Record
from guestinit.sources.schedule import Attempt, metadata_pace

MOST_REQUESTS = 4
DOCKER_KEY, SDC_KEY = PLATFORM_KEYS
LIST_KEYS = (*PLATFORM_KEYS, OWNER_KEY)


def wanted_keys(config: Config) -> list[str]:
    """Every key that this guest needs, the most urgent first."""
    keys = [SDC_KEY, OWNER_KEY, DOCKER_KEY, cns.needed_key(config.dns)]
    return [*keys, ADDRESSES_KEY, NICS_KEY] if config.addresses_enabled else keys


def choose_keys(keys: list[str], earlier: Record, purpose: Purpose) -> list[str]:
    """The lists, then what this boot has not read yet, then whatever else may have changed."""
    chosen = [SDC_KEY, OWNER_KEY, *(key for key in keys if key not in earlier.read), ADDRESSES_KEY]
    if earlier.values.get(DOCKER_KEY):
        chosen.append(DOCKER_KEY)
    chosen += earlier.faults
    if purpose in (Purpose.BOOT, Purpose.COMMAND):
        chosen += [NICS_KEY, DOCKER_KEY]
    return [key for key in dict.fromkeys(chosen) if key in keys][:MOST_REQUESTS]


class MetadataFeed(Feed):
    def __init__(
        self,
        config: Config,
        machine: Machine,
        transport: str,
        jobs: Jobs,
        check_addresses: Callable[[str], None],
    ) -> None:
        settings = config.metadata
        limit = Limit(settings.burst, settings.refill)
        super().__init__("metadata", limit, metadata_pace(settings), config, machine, jobs)
        self.keys = wanted_keys(config)
        self._transport = transport
        self._check_addresses = check_addresses
        self._path = transport.partition(":")[2]

    def unfinished(self, record: Record) -> bool:
        return not record.read.issuperset(self.keys)

    def read(self, earlier: Record, purpose: Purpose) -> Record:
        """All or nothing: an entry on its way between two keys must not vanish from both."""
        self.pay(purpose)
        keys = choose_keys(self.keys, earlier, purpose)
        values = dict(earlier.values)
        faults = {key: fault for key, fault in earlier.faults.items() if key not in keys}
        replies = {}
        try:
            with connect(self._transport) as client:
                for key in keys:
                    try:
                        replies[key] = client.get(key)
                    except TooLargeError as error:
                        faults[key] = f"{key}: {error}"
                    except RefusedError as error:
                        if key in LIST_KEYS or key == ADDRESSES_KEY:
                            raise
                        faults[key] = f"{key}: {error}"  # only a hint is missing
        except MetadataError as error:
            raise MetadataError(self._failed(error)) from error
        for key, reply in replies.items():
            try:
                value = "" if reply is None else _checked(key, reply, values.get(key))
                if key == ADDRESSES_KEY:
                    self._check_addresses(value)
                values[key] = value
            except text.InputError as error:
                faults[key] = str(error)
        return Record(values, faults, earlier.read.union(keys))

    def _attempt(self, known: Record, purpose: Purpose, asked: float) -> Record:
        """A port that is missing, or is not ours to open, costs nothing."""
        try:
            os.stat(self._path)
            if not os.access(self._path, os.R_OK | os.W_OK):
                raise PermissionError
        except OSError as error:
            is_denied = isinstance(error, PermissionError)
            if is_denied and known.answered is not None:  # root's answer is the best there is
                raise PutOffError(self.schedule.pace.longest) from None
            why = "permission denied; run this as root" if is_denied else error.strerror
            attempt = Attempt(purpose, asked, time.monotonic(), failures=1)
            return known._replace(attempt=attempt, error=self._failed(why))
        return super()._attempt(known, purpose, asked)

    def _failed(self, cause: object) -> str:
        return f"cannot read metadata from {self._path}: {cause}"


def _checked(key: str, reply: bytes, accepted: Optional[str]) -> str:
    with text.about(f"{key}: "):
        value = text.decode(reply)
    if value != accepted and key in (*LIST_KEYS, ADDRESSES_KEY, NICS_KEY):
        text.load_objects(key, value)
    return value
