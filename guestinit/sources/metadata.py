"""Which metadata keys a fetch reads, and what it makes of them."""

import os
from typing import Callable, Optional

from guestinit.config import Config
from guestinit.inputs import text
from guestinit.mdata.client import connect
from guestinit.mdata.protocol import MetadataError, RefusedError, TooLargeError
from guestinit.model import ADDRESSES_KEY, NICS_KEY, OWNER_KEY, PLATFORM_KEYS, Machine
from guestinit.runtime.jobs import Jobs
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.dns import cns
from guestinit.sources.feed import Feed
from guestinit.sources.record import Answer
from guestinit.sources.schedule import metadata_pace

MOST_REQUESTS = 4
DOCKER_KEY, SDC_KEY = PLATFORM_KEYS
LIST_KEYS = (*PLATFORM_KEYS, OWNER_KEY)


def wanted_keys(config: Config) -> list[str]:
    """Every key that this guest needs, the most urgent first."""
    keys = [SDC_KEY, OWNER_KEY, DOCKER_KEY, cns.needed_key(config.dns)]
    return [*keys, ADDRESSES_KEY, NICS_KEY] if config.addresses_enabled else keys


def choose_keys(keys: list[str], earlier: Answer, purpose: Purpose) -> list[str]:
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

    def obstacle(self) -> Optional[OSError]:
        try:
            os.stat(self._path)
            if not os.access(self._path, os.R_OK | os.W_OK):
                raise PermissionError
        except PermissionError:
            return PermissionError(self._failed("permission denied; run this as root"))
        except OSError as error:
            return OSError(self._failed(error.strerror))
        return None

    def unfinished(self, answer: Answer) -> bool:
        return not answer.read.issuperset(self.keys)

    def keys_due(self, earlier: Answer, purpose: Purpose) -> list[str]:
        return choose_keys(self.keys, earlier, purpose)

    def read(self, keys: list[str], earlier: Answer) -> Answer:
        """All or nothing: an entry on its way between two keys must not vanish from both."""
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
        return Answer(values, faults, earlier.read.union(keys))

    def _failed(self, cause: object) -> str:
        return f"cannot read metadata from {self._path}: {cause}"


def _checked(key: str, reply: bytes, accepted: Optional[str]) -> str:
    with text.about(f"{key}: "):
        value = text.decode(reply)
    if value != accepted and key in (*LIST_KEYS, ADDRESSES_KEY, NICS_KEY):
        text.load_objects(key, value)
    return value
