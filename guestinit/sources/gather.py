"""All the sources behind one face, for a main loop that must never wait."""

import time
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Callable, NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import (
    LOCAL,
    OWNER_KEY,
    PIN,
    PLATFORM_KEYS,
    Candidate,
    Candidates,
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
from guestinit.sources.dns.names import Names
from guestinit.sources.feed import Feed
from guestinit.sources.listing import entries_named, list_wanted
from guestinit.sources.metadata import MetadataFeed
from guestinit.sources.record import Answer
from guestinit.sources.report import MetadataReport, SourceReport, report_on


class Caller(Enum):
    BOOT = "boot"
    DAEMON = "daemon"
    COMMAND = "command"


class _Needs(NamedTuple):
    """The start of the latest trouble that each source could cure."""

    listed: Optional[float]
    anywhere: Optional[float]
    names: Mapping[str, Optional[float]]


class Sources:
    """Reads only caches until `poll`, which starts lookups on threads. Those call `wake`."""

    def __init__(
        self,
        config: Config,
        machine: Machine,
        transport: str,
        wake: Callable[[], None],
        caller: Caller,
        check_addresses: Optional[Callable[[str], None]] = None,
    ) -> None:
        self._config = config
        self._caller = caller
        self._wake: Optional[Callable[[], None]] = wake
        self._jobs = jobs = Jobs(self._woken)
        self._purpose = Purpose.COMMAND if caller is Caller.COMMAND else Purpose.BOOT
        self._names = Names(config, machine, self._woken, self._purpose)
        self._metadata: Optional[MetadataFeed] = None
        self._cloudapi: Optional[CloudApiFeed] = None
        if transport != "none":
            self._metadata = MetadataFeed(config, machine, transport, jobs, check_addresses)
        if config.cloudapi:
            self._cloudapi = CloudApiFeed(config.cloudapi, config, machine, jobs)
        for feed in self._feeds():
            feed.ledger.is_commands = caller is Caller.COMMAND
        self._polled = False
        self._trouble: Mapping[str, float] = {}
        self._since: dict[Feed, Optional[float]] = {}  # the trouble that each feed could cure
        self._listed: Optional[tuple[Optional[Answer], Wanted]] = None
        self._needed: Optional[tuple[object, _Needs]] = None

    def poll(self, trouble: Mapping[str, float]) -> bool:
        """`trouble` gives volumes that need an address the monotonic time when that began.

        True if `wanted`, `candidates` or an error may have changed.
        """
        changed = self._jobs.collect() or not self._polled
        if self._wake is None:
            return changed
        if not self._polled:
            self._begin()
        if self._metadata:
            changed |= self._poll_feed(self._metadata, self._needs(trouble).listed)
        needs = self._needs(trouble)  # after the metadata, which may have changed the lists
        if self._cloudapi:
            self._cloudapi.names = frozenset(volume.name for volume in self.wanted().volumes)
            changed |= self._poll_feed(self._cloudapi, needs.anywhere)
        changed |= self._names.poll(needs.names, self.wanted().complete)
        if not (self._metadata and self._metadata.running):
            self._names.expect_demand(False)
        return changed

    def demand(self) -> None:
        """An operator's refresh: look now, as a command, past our caches."""
        self._names.demand()
        self._names.expect_demand(True)
        if self._metadata:
            self._metadata.schedule.ask(Purpose.COMMAND, time.monotonic())
        if self._cloudapi and self._since.get(self._cloudapi) is not None:
            self._cloudapi.schedule.ask(Purpose.COMMAND, time.monotonic())

    def busy(self) -> bool:
        """Whether a lookup is running, or asked for and not put off."""
        asked = any(feed.schedule.asked(time.monotonic()) for feed in self._feeds())
        return not self._polled or asked or len(self._jobs) > 0 or self._names.busy()

    def next_due(self) -> float:
        """The monotonic time when `poll` next has something to start; it may be infinite."""
        if not self._polled:
            return time.monotonic()
        idle = (feed for feed in self._feeds() if not feed.running)
        due = (feed.schedule.next(self._since.get(feed)) for feed in idle)
        return min([self._names.next_due(), *due])

    def network_changed(self) -> None:
        self._names.retry_failed()

    def wanted(self) -> Wanted:
        """The same object while nothing has changed."""
        answer = self._answer()
        if self._listed is None or self._listed[0] != answer:
            wanted = list_wanted(self._config, answer)
            same = self._listed and self._listed[1] == wanted
            self._listed = answer, self._listed[1] if self._listed and same else wanted
        return self._listed[1]

    def candidates(self, volume: Volume) -> Candidates:
        if volume.origin == PIN and is_address(volume.host):
            return Candidates((Candidate(volume.host, PIN),))
        if name := _own_name(volume):
            parts = [self._names.candidates(name)]
        else:
            live = volume.origin not in PLATFORM_KEYS
            parts = [Candidates((Candidate(volume.host, volume.origin, live),))]
        if name := self._cns_name(volume):
            parts.append(self._names.candidates(name, "cns"))
        elif volume.origin != PIN and storage_vm(volume.export):
            parts.append(Candidates(notes=("its CNS zone is unknown; set cns_zone under [dns]",)))
        if self._cloudapi and volume.origin != PIN:
            parts.append(self._cloudapi.candidates(volume, volume.name in self._trouble))
        return _joined(parts)

    def cannot_follow(self, volume: Volume, address: str) -> Optional[tuple[str, str]]:
        """Why no source that is kept up to date gives this address, and what to set."""
        name, derived = _own_name(volume), self._cns_name(volume)
        found = self.candidates(volume).found
        for each in (*found, *(self._names.candidates(derived).found if derived else ())):
            # An address that somebody typed counts, unless CNS was meant to take over from it.
            is_typed = each.source == volume.origin and derived
            # A zone's mount table may hold only the name that the mount was made with.
            if each.live and not is_typed and (each.address == address or not is_address(address)):
                return None
        if self._cloudapi:
            listed = self._cloudapi.candidates(volume, in_trouble=False)
            is_fresh = self._cloudapi.record.attempt and not listed.notes
            if is_fresh and address in (c.address for c in listed.found):
                return None
        lookup = self._names.candidates(name or derived or "")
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
        answer = self._answer()
        return "" if answer is None else answer.values.get(key)

    def report(self) -> MetadataReport:
        sources = {
            feed.source: SourceReport(feed.fetches, feed.errors, feed.record.error)
            for feed in self._feeds()
        }
        if self._cloudapi and self._since.get(self._cloudapi) is None:
            # Nothing will ask it again, so its error would stand for ever.
            sources["cloudapi"] = sources["cloudapi"]._replace(error=None)
        # A guest without DNS is not unwell for lacking a CNS name that nobody asked for.
        names = filter(None, map(_own_name, self.wanted().volumes))
        error = next(filter(None, map(self._names.error, names)), None)
        sources["dns"] = SourceReport(self._names.fetches, self._names.errors, error)
        if self._metadata is None:
            return MetadataReport(sources=sources)
        return report_on(self._metadata, self._since.get(self._metadata), sources)

    def listings(self, name: str) -> list[dict[str, object]]:
        """Every list's entry for this volume, as it was written, weakest first."""
        return entries_named(name, self._config, self._answer())

    def close(self) -> None:
        """Lookups that are under way end by their deadlines, unheard."""
        self._wake = None

    def _woken(self) -> None:
        wake = self._wake
        if wake:
            wake()

    def _begin(self) -> None:
        self._polled = True
        feed, now = self._metadata, time.monotonic()
        if feed is None:
            return
        if self._caller is not Caller.DAEMON:
            feed.schedule.ask(self._purpose, now)
        elif feed.record.attempt and not feed.record.error and feed.unfinished(feed.record.answer):
            feed.schedule.ask(Purpose.RECOVERY, now)
        else:
            feed.schedule.resume(now)

    def _feeds(self) -> list[Feed]:
        return [feed for feed in (self._metadata, self._cloudapi) if feed]

    def _poll_feed(self, feed: Feed, since: Optional[float]) -> bool:
        first_use = feed is self._cloudapi and since is not None and self._since.get(feed) is None
        if first_use and self._caller is not Caller.DAEMON and not feed.fetches:
            feed.schedule.ask(self._purpose, time.monotonic())  # it may take the last tokens
        self._since[feed] = since
        return feed.poll(since)

    def _needs(self, trouble: Mapping[str, float]) -> _Needs:
        """Worked out again only when the lists or the trouble have changed."""
        self._trouble = dict(trouble)
        basis = (self._answer(), self._trouble)
        if self._needed is None or self._needed[0] != basis:
            movable = [v for v in self.wanted().volumes if v.origin != PIN or _own_name(v)]
            users: dict[str, list[Volume]] = {}
            for volume in movable:
                for name in filter(None, (_own_name(volume), self._cns_name(volume))):
                    users.setdefault(name, []).append(volume)
            listed = self._latest_trouble(each for each in movable if each.origin != LOCAL)
            names = {name: self._latest_trouble(volumes) for name, volumes in users.items()}
            self._needed = basis, _Needs(listed, self._latest_trouble(movable), names)
        return self._needed[1]

    def _latest_trouble(self, volumes: Iterable[Volume]) -> Optional[float]:
        starts = (self._trouble[each.name] for each in volumes if each.name in self._trouble)
        return max(starts, default=None)

    def _answer(self) -> Optional[Answer]:
        feed = self._metadata
        if feed is None:
            return None
        will_fetch = self._polled or self._caller is not Caller.COMMAND
        if will_fetch and feed.record.attempt is None and not feed.put_off:
            return Answer()  # an earlier boot's lists are for when this one can get none
        return feed.record.answer

    def _cns_name(self, volume: Volume) -> Optional[str]:
        uuid = storage_vm(volume.export)
        if uuid is None or volume.origin == PIN:
            return None
        answer = self._answer()
        domain = cns.domain(self._config.dns, answer.values if answer else {})
        return f"{uuid}.{domain}." if domain else None


def _own_name(volume: Volume) -> Optional[str]:
    return None if is_address(volume.host) else volume.host


def _joined(parts: list[Candidates]) -> Candidates:
    """Each address once, in its best place, and live if any source keeps it up to date."""
    found: dict[str, Candidate] = {}
    for candidate in (each for part in parts for each in part.found):
        if candidate.live > found.setdefault(candidate.address, candidate).live:
            found[candidate.address] = candidate
    notes = tuple(note for part in parts for note in part.notes)
    return Candidates(tuple(found.values()), any(part.pending for part in parts), notes)
