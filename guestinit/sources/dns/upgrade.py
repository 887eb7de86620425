"""Reads the first release's DNS cache, which had a shape of its own, until a fetch replaces it."""

from collections.abc import Mapping
from typing import NamedTuple, Optional

from guestinit.sources.record import Answer, Archive, Lifetime, Record
from guestinit.sources.schedule import MIN_TTL, Attempt


class _Lookup(NamedTuple):
    addresses: tuple[str, ...]
    source: str
    attempt: Optional[Attempt] = None
    error: Optional[str] = None


class _Cache(NamedTuple):
    names: Mapping[str, _Lookup]


def load(archive: Archive) -> Record:
    caches = archive.lasting.read("dns.json", _Cache), archive.current.read("dns.latest", _Cache)
    lookups = {name: each for cache in caches if cache for name, each in cache.names.items()}
    attempts = {name: each.attempt for name, each in lookups.items() if each.attempt}
    answer = Answer(
        {name: " ".join([each.source, *each.addresses]) for name, each in lookups.items()},
        {name: each.error for name, each in lookups.items() if each.error},
        lifetimes={
            name: Lifetime(each.started, each.ended + max(each.ttl or 0, MIN_TTL))
            for name, each in attempts.items()
        },
    )
    return Record(answer, min(attempts.values(), key=lambda each: each.ttl or 0, default=None))
