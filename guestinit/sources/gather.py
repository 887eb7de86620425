"""All the sources behind one face, for a main loop that must never wait."""

import math
import time
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Callable, NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import (
    ADDRESSES_KEY,
    LOCAL,
    NICS_KEY,
    OWNER_KEY,
    PIN,
    PLATFORM_KEYS,
    Candidate,
    Candidates,
    Listing,
    Machine,
    Volume,
    Wanted,
    is_address,
    storage_vm,
)
from guestinit.runtime.jobs import Jobs
from guestinit.sources.budget import Purpose
from guestinit.sources.cloudapi.feed import CloudApiFeed
from guestinit.sources.dns import cns
from guestinit.sources.dns.feed import DnsFeed
from guestinit.sources.feed import Feed
from guestinit.sources.listing import entries_named, list_wanted
from guestinit.sources.metadata import LIST_KEYS, MetadataFeed
from guestinit.sources.record import Record

# What a guest with no metadata service has.
_NO_METADATA = Record(dict.fromkeys((*LIST_KEYS, ADDRESSES_KEY, NICS_KEY), ""))


class Caller(Enum):
    BOOT = "boot"
    DAEMON = "daemon"
    COMMAND = "command"
    RESCUE = "rescue"  # a command that minds only the mounts that it is asked to move


class SourceReport(NamedTuple):
    fetches: int  # by this process, as are the errors
    errors: int
    error: Optional[str]  # the current one


class MetadataReport(NamedTuple):
    age: Optional[float] = None  # seconds since this boot's last good fetch
    budget: Optional[int] = None
    error: Optional[str] = None
    next_fetch: Optional[float] = None  # seconds
    sources: Mapping[str, SourceReport] = {}


class Sources:
    """Reads only caches until `poll`, which starts fetches in `jobs`. The caller collects them."""

    def __init__(
        self,
        config: Config,
        machine: Machine,
        transport: str,
        caller: Caller,
        jobs: Jobs,
        check_addresses: Callable[[str], None],
    ) -> None:
        self._config = config
        self._caller = caller
        self._purpose = Purpose.COMMAND if caller is Caller.COMMAND else Purpose.BOOT
        self._dns = DnsFeed(config, machine, jobs)
        self._metadata: Optional[MetadataFeed] = None
        if transport != "none":
            self._metadata = MetadataFeed(config, machine, transport, jobs, check_addresses)
        self._cloudapi = config.cloudapi and CloudApiFeed(config.cloudapi, config, machine, jobs)
        self._all: list[Feed] = list(filter(None, (self._metadata, self._cloudapi, self._dns)))
        for feed in self._all:
            feed.ledger.is_commands = caller is Caller.COMMAND
        self._polled = False
        self._trouble: Mapping[str, float] = {}
        self._urgent: Mapping[str, float] = {}
        self._listed: Optional[tuple[object, Wanted]] = None
        self._assigned: object = None
        self._followed: tuple[Volume, ...] = ()

    def poll(self, trouble: Mapping[str, float], doubts: Mapping[str, float]) -> bool:
        """`trouble` gives volumes that need an address the monotonic time when that began.
        `doubts` does so for those that may need one, which is reason enough to ask DNS alone.

        True if `wanted`, `candidates` or an error may have changed.
        """
        changed = not self._polled
        if not self._polled:
            self._begin()
        self._trouble, self._urgent = dict(trouble), {**doubts, **trouble}
        self._assign()
        for feed in self._feeds():
            changed |= feed.poll()
            self._assign()  # the lists may have changed
        return changed

    def follow(self, volumes: tuple[Volume, ...]) -> None:
        """Others' mounts, whose names are to be looked up too."""
        self._followed = volumes
        if self._polled:
            self._assign()

    def demand(self) -> None:
        """An operator's refresh: fetch now, as a command, past our caches."""
        self._dns.demand()
        if self._metadata:
            self._metadata.schedule.ask(Purpose.COMMAND, time.monotonic())
        if self._cloudapi and self._cloudapi.trouble is not None:
            self.ask_cloudapi()

    def busy(self) -> bool:
        """Whether a fetch is running, or asked for and not put off."""
        now = time.monotonic()
        return not self._polled or any(f.running or f.schedule.asked(now) for f in self._feeds())

    def next_due(self) -> float:
        """The monotonic time when `poll` next has something to start; it may be infinite."""
        due = (feed.schedule.next(feed.trouble) for feed in self._feeds() if not feed.running)
        return min(due, default=math.inf) if self._polled else time.monotonic()

    def network_changed(self) -> None:
        self._dns.retry_failed()

    def wanted(self) -> Wanted:
        """The same object while nothing has changed."""
        record = self._lists()
        basis = record.values, record.faults
        if self._listed is None or self._listed[0] != basis:
            self._listed = basis, list_wanted(self._config, record)
        return self._listed[1]

    def candidates(self, volume: Volume, in_outage: bool = False) -> Candidates:
        """In an outage, a change of a name that is not known to rotate needs no confirming."""
        in_outage |= volume.name in self._urgent
        if volume.origin == PIN and is_address(volume.host):
            return Candidates((Candidate(volume.host, PIN),))
        if name := _own_name(volume):
            parts = [self._dns.candidates(name, None, in_outage)]
        else:
            live = volume.origin not in PLATFORM_KEYS
            parts = [Candidates((Candidate(volume.host, volume.origin, live),))]
        if name := self._cns_name(volume):
            parts.append(self._dns.candidates(name, "cns", in_outage))
        elif volume.origin != PIN and storage_vm(volume.export):
            parts.append(Candidates(notes=("its CNS zone is unknown; set cns_zone under [dns]",)))
        if self._cloudapi and volume.origin != PIN and not volume.is_followed:
            parts.append(self._cloudapi.candidates(volume, volume.name in self._trouble))
        return _joined(parts)

    def cannot_follow(self, volume: Volume, address: str) -> Optional[tuple[str, str]]:
        """Why no source that is kept up to date gives this address, and what to set."""
        name, derived = _own_name(volume), self._cns_name(volume)
        found = self.candidates(volume).found
        for each in (*found, *(self._dns.candidates(derived).found if derived else ())):
            # An address that somebody typed counts, unless CNS was meant to take over from it.
            is_typed = each.source == volume.origin and derived
            # A zone's mount table may hold only the name that the mount was made with.
            if each.live and not is_typed and (each.address == address or not is_address(address)):
                return None
        if self._cloudapi:
            listed = self._cloudapi.candidates(volume)
            is_fresh = self._cloudapi.record.attempt and not listed.notes
            if is_fresh and address in (c.address for c in listed.found):
                return None
        lookup = self._dns.candidates(name or derived or "")
        gives = ", ".join(c.address for c in lookup.found if c.live) or "no address"
        said = "; ".join(lookup.notes) or f"{(name or derived or '').rstrip('.')} gives {gives}"
        if volume.origin == PIN:
            return "it is pinned to another", f"guestinit unpin {volume.name}"
        if name:
            return said, f"correct {name}, or its record"
        if volume.origin not in PLATFORM_KEYS and not derived:
            return f"{volume.origin} lists {volume.host}", f"correct the entry in {volume.origin}"
        frozen = f"Triton never updates {volume.origin}"
        if not storage_vm(volume.export):
            return frozen, f"list the volume by a name in {OWNER_KEY}, or set up [cloudapi]"
        return (
            said if derived else f"{frozen}, and its CNS zone is unknown",
            "enable CNS, and set cns_zone under [dns] to the suffix that begins with inst in "
            "`triton network get` of the volume's network",
        )

    def ask_cloudapi(self) -> None:
        """It is otherwise asked only in trouble."""
        if self._cloudapi:
            self._cloudapi.schedule.ask(Purpose.COMMAND, time.monotonic())

    def value(self, key: str) -> Optional[str]:
        """The last good value: None if it was never read, and "" if there is no such key."""
        return self._lists().values.get(key)

    def report(self) -> MetadataReport:
        sources = {f.source: SourceReport(f.fetches, f.errors, f.record.error) for f in self._all}
        if self._cloudapi and self._cloudapi.trouble is None:
            # Nothing will ask it again, so its error would stand for ever.
            sources["cloudapi"] = sources["cloudapi"]._replace(error=None)
        # A guest without DNS is not unwell for lacking a CNS name that nobody asked for.
        faults = (self._dns.record.faults.get(each.host) for each in self.wanted().volumes)
        sources["dns"] = sources["dns"]._replace(error=next(filter(None, faults), None))
        if (feed := self._metadata) is None:
            return MetadataReport(sources=sources)
        now, record, due = time.monotonic(), feed.record, feed.schedule.next(feed.trouble)
        return MetadataReport(
            age=None if record.answered is None else max(0.0, now - record.answered),
            budget=feed.ledger.balance(),
            error=record.error or next(iter(record.faults.values()), None),
            next_fetch=feed.ledger.wait(Purpose.COMMAND)
            if due == math.inf
            else max(0.0, due - now),
            sources=sources,
        )

    def listings(self, name: str) -> list[Listing]:
        """Every list's entry for this volume, as it was written, weakest first."""
        return entries_named(name, self._config, self._lists())

    def _begin(self) -> None:
        self._polled = True
        feed, now = self._metadata, time.monotonic()
        if feed is None:
            return
        if self._caller is not Caller.DAEMON:
            feed.schedule.ask(self._purpose, now)
        elif feed.record.attempt and not feed.record.error and feed.unfinished(feed.record):
            feed.schedule.ask(Purpose.RECOVERY, now)
        else:
            feed.schedule.resume(now)

    def _feeds(self) -> list[Feed]:
        return [feed for feed in self._all if feed is not self._dns or self._dns.names]

    def _assign(self) -> None:
        """Tells each feed what it is needed for, when the lists or the trouble have changed."""
        wanted = self.wanted()
        basis = self._listed, self._trouble, self._urgent, self._followed
        if self._assigned == basis:
            return
        self._assigned = basis
        volumes = (*wanted.volumes, *self._followed)
        users: dict[str, list[Volume]] = {}
        for volume in volumes:
            for name in self._names(volume):
                users.setdefault(name, []).append(volume)
        # Whether a pin still agrees with the sources is worth knowing, though never in a hurry.
        for volume in (each.unpinned() for each in volumes if each.origin == PIN):
            for name in self._names(volume):
                users.setdefault(name, [])
        names = {name: _latest(self._urgent, some) for name, some in users.items()}
        self._dns.want(names, wanted.complete, self._purpose)
        movable = [v for v in volumes if not v.is_followed and (v.origin != PIN or _own_name(v))]
        if self._metadata:
            self._metadata.trouble = _latest(
                self._trouble, (v for v in movable if v.origin != LOCAL)
            )
        if feed := self._cloudapi:
            feed.names, was_idle = [each.name for each in wanted.volumes], feed.trouble is None
            feed.trouble = _latest(self._trouble, movable)
            if feed.trouble and was_idle and self._caller is not Caller.DAEMON and not feed.fetches:
                feed.schedule.ask(self._purpose, time.monotonic())  # it may take the last tokens

    def _lists(self) -> Record:
        if (feed := self._metadata) is None:
            return _NO_METADATA
        will_fetch = self._polled or self._caller is not Caller.COMMAND
        if will_fetch and feed.record.attempt is None and not feed.put_off:
            return Record({})  # an earlier boot's lists are for when this one can get none
        return feed.record

    def _names(self, volume: Volume) -> Iterable[str]:
        return filter(None, (_own_name(volume), self._cns_name(volume)))

    def _cns_name(self, volume: Volume) -> Optional[str]:
        uuid = storage_vm(volume.export)
        if uuid is None or volume.origin == PIN:
            return None
        domain = cns.domain(self._config.dns, self._lists().values)
        return f"{uuid}.{domain}." if domain else None


def _latest(starts: Mapping[str, float], volumes: Iterable[Volume]) -> Optional[float]:
    return max((starts[each.name] for each in volumes if each.name in starts), default=None)


def _own_name(volume: Volume) -> Optional[str]:
    return None if is_address(volume.host) else volume.host


def _joined(parts: list[Candidates]) -> Candidates:
    """Each address once, in its best place, and live if any source keeps it up to date."""
    found: dict[str, Candidate] = {}
    for candidate in (each for part in parts for each in part.found):
        best = found.setdefault(candidate.address, candidate)
        if (candidate.live, best.needs_proof) > (best.live, candidate.needs_proof):
            found[candidate.address] = candidate
    notes = tuple(note for part in parts for note in part.notes)
    return Candidates(tuple(found.values()), any(part.pending for part in parts), notes)
