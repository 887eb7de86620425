"""How things stand, without a request, a lock or root."""

from guestinit import brands
from guestinit.config import Config
from guestinit.status import published
from guestinit.status.documents import Status


def current(config: Config) -> Status:
    """The daemon's word, or else the mount table, the cached lists and the last pass's findings."""
    machine = brands.machine(config)
    last = published.read(config, machine)
    if last and last["daemon"]:
        return last
    from guestinit.status.recall import recall  # which takes as long to load as all the rest

    return recall(config, brands.load(config), machine, last)
