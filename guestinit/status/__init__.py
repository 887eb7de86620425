"""How things stand. While a daemon runs this only reads its file, and loads next to nothing."""

from guestinit import brands
from guestinit.config import Config
from guestinit.status import published
from guestinit.status.documents import Document


def current(config: Config) -> Document:
    machine = brands.machine(config)
    last = published.read(config, machine)
    # A daemon wakes for every change in the mount table, and knows more than the caches.
    if last and last["daemon"]:
        return last

    from guestinit.status.recall import reconstruct

    return reconstruct(config, brands.load(config), machine, last)
