"""Takes receipts from each mount's server while this guest changes its files.

Each file system has a book, which says when to look and how hard. Each server has a desk, where one
job at a time works on copies of the books that are due.

It has connections of its own, since a commit can be slow and must not pass for a silent server.
"""

import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple, Optional

from guestinit.brands.base import Brand
from guestinit.errors import GuestinitError
from guestinit.model import Coverage, Finding, Identity, Mount, Question, Tally, Verdict, Writes
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.receipts import FAR, NEARBY, OPEN, Effort, has_news, settled, times
from guestinit.nfs.rpc import SilentError
from guestinit.nfs.server import Server
from guestinit.runtime.backoff import in_proportion
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes.identities import Identities

log = logging.getLogger(__name__)

# Seconds between looks: while files change, and without a count of changes, while they do not.
_OFTEN, _SELDOM = 0.5, 1.5
_BLINDLY, _AFRESH, _SAVE_AFTER, _TIMEOUT = 10, 120, 5, 1  # seconds
_WRITTEN_BACK = 60  # seconds after which a server has made a write stable unasked
# Searches for a change that no receipt shows get a fiftieth of the time, and may save some up.
_SEARCH_SHARE, _MOST_SAVED = 1 / 50, 10
_COMPARISON = Effort(NEARBY.pages, in_open_files=True, is_afresh=True)

_Place = tuple[str, int]  # an address and a port
_Evidence = Callable[[Question], Optional[Identity]]


class _Activity(Enum):
    """What the kernel's count of a file system's changes said at the last look."""

    IDLE = auto()
    BEGINNING = auto()  # it had moved, so one more look is due
    WRITING = auto()  # as it had at the look before
    UNCOUNTED = auto()


_BUSY = (_Activity.BEGINNING, _Activity.WRITING)


class _Uncommitted(NamedTuple):
    """Files' times that the kernel has yet to make stable."""

    times: Mapping[bytes, int]
    writes: Writes
    seen: float
    reach: Optional[Coverage]


@dataclass
class _Book:
    """The mounts of one file system. A receipt from any of them serves for all."""

    questions: Sequence[Question] = ()  # the one that last had news first
    activity: _Activity = _Activity.IDLE
    explained: int = 0  # the kernel's count of changes, as far as receipts show them
    looked: float = -math.inf
    had_news: float = -math.inf
    afresh_at: float = 0
    searches_at: float = 0  # where there is no count to tell of a change
    uncommitted: Optional[_Uncommitted] = None
    lead: int = 0  # of its server's clock
    reach: Optional[Coverage] = None  # of its receipts
    covered: Optional[Coverage] = None  # by those that are stable
    notes: dict[Question, Identity] = field(default_factory=dict)  # from the last look

    def due(self, tally: Optional[Tally]) -> float:
        if (
            self.uncommitted
            or self.activity in _BUSY
            or (tally and tally.changes != self.explained)
        ):
            return self.looked + _OFTEN
        if tally is None:
            quiet = self.looked - self.had_news
            return min(self.afresh_at, self.looked + in_proportion(quiet, _OFTEN, _SELDOM))
        return self.afresh_at

    def begin(self, changes: Optional[int], now: float, savings: float) -> list[Effort]:
        """Enters a look. Returns the efforts to make in turn, until one brings news."""
        glance, self.looked = Effort(is_afresh=now >= self.afresh_at), now
        if glance.is_afresh:
            self.afresh_at = now + _AFRESH
        if changes is None:
            self.activity = _Activity.UNCOUNTED
            return [glance, *[NEARBY] * (now >= self.searches_at), *[FAR] * glance.is_afresh]
        if changes == self.explained:
            self.activity = _Activity.IDLE
            return [glance]
        self.activity = _Activity.WRITING if self.activity in _BUSY else _Activity.BEGINNING
        is_searched = savings > _MOST_SAVED / 2 * self._has_just_had_news()
        if is_searched or self._has_just_had_news():  # it is dealt with, even if nothing is found
            self.explained = changes
        return [glance, NEARBY, OPEN, FAR] if is_searched else [glance]

    def accounts_for(self, tally: Tally) -> bool:
        """After a look. Other calls may have failed, but a write that it missed is somewhere."""
        has_written = self.reach and tally.writes.calls != self.reach.tally.writes.calls
        return self.explained == tally.changes and (self._has_just_had_news() or not has_written)

    def _has_just_had_news(self) -> bool:
        """The count lags, so it may then tell of changes that the receipts have."""
        return self.looked < self.had_news + 2 * _OFTEN

    def settle(self, writes: Writes, now: float) -> None:
        """Marks the times that the kernel has committed since an earlier look, and awaits more."""
        if awaited := self.uncommitted:
            if not writes.has_committed(awaited.writes) and now < awaited.seen + _WRITTEN_BACK:
                return
            for question, notes in self.notes.items():
                stable = settled(notes.receipts, awaited.times)
                self.notes[question] = notes._replace(receipts=stable)
            self.covered = awaited.reach
        files = (each for notes in self.notes.values() for each in notes.receipts)
        rest = {each.handle: each.changed for each in files if each.stable != each.changed}
        may_be_ours = awaited or self.activity is not _Activity.IDLE
        is_awaited = rest and may_be_ours
        self.uncommitted = _Uncommitted(rest, writes, now, self.reach) if is_awaited else None

    def is_stable(self) -> bool:
        """Whether the latest change that this look found is."""
        latest = [each for notes in self.notes.values() for each in notes.receipts[:1]]
        return bool(latest) and all(each.stable == each.changed for each in latest)


@dataclass
class _Desk:
    """One server's."""

    server: Server
    devices: list[str] = field(default_factory=list)  # of its books
    rests_until: float = 0
    spent_until: float = -math.inf  # when its searches will have been paid for

    def savings(self, now: float) -> float:
        return min((now - self.spent_until) * _SEARCH_SHARE, _MOST_SAVED)


def _mount_of(question: Question) -> Mount:
    assert question.mount
    return question.mount


def consult(brand: Brand, question: Question, known: Knowledge) -> Optional[Identity]:
    """Fresh notes from the address that the question's mount is using, if that answers. A server
    that is to replace it must have all that it has, committed or not."""
    own = question._replace(address=_mount_of(question).address)
    with suppress(GuestinitError), closing(Server(own.address, own.port)) as server:
        if fresh := _take(brand, server, own, known, _COMPARISON):
            return fresh._replace(receipts=settled(fresh.receipts, dict(times(fresh.receipts))))
    return None


def _may_be_delegated(brand: Brand, mount: Mount) -> bool:
    return brand.insight.takes_delegations and mount.version == 4


def _take(
    brand: Brand, server: Server, question: Question, known: Knowledge, effort: Optional[Effort]
) -> Optional[Identity]:
    mount = _mount_of(question)
    if effort and mount.mode == "rw" and not _may_be_delegated(brand, mount):
        effort = effort._replace(commits=True)
    return server.take_receipts(question, known, effort, _TIMEOUT)


def _with_companions(proven: Sequence[Question], mounts: Sequence[Mount]) -> Iterator[Question]:
    """And one for each other file system that would move with them."""
    yield from proven
    ours = [question.mount for question in proven if question.mount]
    groups, devices = {(m.address, m.group) for m in ours}, {m.device for m in ours}
    for mount in sorted(mounts, key=lambda mount: len(mount.export)):
        if (
            mount.mountpoint
            and (mount.address, mount.group) in groups
            and mount.device not in devices
        ):
            devices.add(mount.device)
            yield Question(mount.address, mount.port, "", mount.export, (mount.version,), mount)


class Scribe:
    def __init__(self, brand: Brand, identities: Identities, jobs: Jobs) -> None:
        self._brand = brand
        self._identities = identities
        self._jobs = jobs
        self._desks: dict[_Place, _Desk] = {}
        self._books: dict[str, _Book] = {}  # by device
        self._save_at = math.inf

    def follow(
        self, findings: Mapping[Question, Optional[Finding]], mounts: Sequence[Mount]
    ) -> None:
        """Attends to the mounts whose own server is proven, or has notes to be proven by."""
        proven = [
            q
            for q, found in findings.items()
            if q.name and q.is_current
            if (found.verdict is Verdict.SAME if found else self._identities.identity(q))
        ]
        wanted: dict[str, list[Question]] = defaultdict(list)
        for question in _with_companions(proven, mounts):
            wanted[_mount_of(question).device].append(question)
        self._books = {m.device: self._books[m.device] for m in mounts if m.device in self._books}
        for desk in self._desks.values():
            desk.devices = []
        for device, questions in wanted.items():
            book = self._books.get(device) or _Book()
            if {*book.questions} != {*questions}:
                self._books[device] = replace(book, questions=questions, afresh_at=0)
            place = questions[0].address, questions[0].port
            self._desks.setdefault(place, _Desk(Server(*place))).devices.append(device)

    def forget(self, device: str) -> None:
        """Even receipts that are on their way are out of date."""
        self._books.pop(device, None)

    def start(self) -> None:
        now = time.monotonic()
        for place, desk in [*self._free_desks()]:
            if not (books := self._books_at(desk)):
                self._desks.pop(place).server.close()
            elif self._due(desk) <= now:
                desk.server.keep_only({q for book in books for q in book.questions})
                if now < desk.server.signs.renews_at:
                    books = [book for book in books if book.due(self._tally(book)) <= now]
                visit = partial(self._visit, desk, [replace(book, notes={}) for book in books])
                self._jobs.start("receipts", place, visit, partial(self._file, desk, books))
        if now >= self._save_at:
            self._save_at = math.inf
            self._identities.save()

    def next_due(self) -> float:
        return min([self._save_at, *(self._due(desk) for _, desk in self._free_desks())])

    def close(self) -> None:
        self.follow({}, ())
        self._save_at = self._save_at if self._save_at == math.inf else 0
        self.start()

    def _free_desks(self) -> Iterator[tuple[_Place, _Desk]]:
        running = self._jobs.running("receipts")
        return ((place, desk) for place, desk in self._desks.items() if place not in running)

    def _books_at(self, desk: _Desk) -> list[_Book]:
        return [self._books[device] for device in desk.devices if device in self._books]

    def _tally(self, book: _Book) -> Optional[Tally]:
        """None where the kernel keeps no count that we can see."""
        mounts = [*map(_mount_of, book.questions)]
        may_write = any(mount.mode == "rw" for mount in mounts)
        return self._brand.insight.tally(mounts[0]) if may_write else Tally()

    def _due(self, desk: _Desk) -> float:
        looks = (book.due(self._tally(book)) for book in self._books_at(desk))
        return max(desk.rests_until, min([desk.server.signs.renews_at, *looks]))

    def _visit(self, desk: _Desk, books: Sequence[_Book]) -> list[_Book]:
        """In a worker. Returns the first of the books, as far as the server answered."""
        insight, began, searched, done = self._brand.insight, time.monotonic(), 0.0, []
        mounts = [_mount_of(question) for book in books for question in book.questions]
        kernel = cache(partial(insight.evidence, mounts))
        with suppress(SilentError):  # the prober will tell of that
            for book in books:
                searched += self._look(desk, book, began, lambda q: kernel().get(_mount_of(q)))
                done.append(book)
        delegated = [mount for mount in mounts if _may_be_delegated(self._brand, mount)]
        delegated += [m for m in mounts if m.security.is_kerberos]  # where we may commit nothing
        writes = insight.writes(delegated) if delegated else {}
        for book in done:
            if book.notes and (counts := writes.get(_mount_of(book.questions[0]))):
                book.settle(counts, began)
            if book.is_stable():
                book.covered = book.reach
        if not any(book.activity is _Activity.WRITING for book in books):
            insight.has_unanswered_change(mounts)  # which learns from each calm moment
        now = time.monotonic()
        desk.spent_until = now - (desk.savings(now) - searched) / _SEARCH_SHARE
        desk.rests_until = now + (now - began - searched)  # a slow server is asked less often
        return done

    def _look(self, desk: _Desk, book: _Book, now: float, evidence: _Evidence) -> float:
        """Returns the seconds that it spent on searching."""
        tally, searched, news = self._tally(book), 0.0, None
        changes, began_look = tally.changes if tally else None, time.monotonic()
        efforts: Sequence[Optional[Effort]] = [None]  # which only renews the client id
        if now >= book.due(tally):
            efforts = book.begin(changes, now, desk.savings(now))
        for effort, question in itertools.product(efforts, book.questions):
            if news and not (effort and effort.is_afresh):  # which is for each of them
                break
            notes = book.notes.get(question) or self._identities.identity(question)
            known, began = Knowledge(notes, partial(evidence, question)), time.monotonic()
            try:
                fresh = _take(self._brand, desk.server, question, known, effort)
            except SilentError:
                raise
            except GuestinitError:
                continue
            if effort is not efforts[0]:
                searched += time.monotonic() - began
            if fresh:
                book.notes[question] = fresh
            if fresh and notes and has_news(notes.receipts, fresh.receipts):
                age = (time.time_ns() - fresh.receipts[0].changed) / 1e9
                # A search may come upon an old change, and that is not the one that was counted.
                if effort is efforts[0] or not tally or time.monotonic() - age > tally.at - _SELDOM:
                    news, book.lead = question, max(round(-age * 1e9), 0)
        if news:
            book.explained, book.had_news, book.searches_at = changes or 0, now, 0
            book.questions = sorted(book.questions, key=lambda question: question != news)
        elif NEARBY in efforts:
            book.searches_at = now + in_proportion(now - book.had_news, _OFTEN, _BLINDLY)
        if tally and book.notes and book.looked == now and book.accounts_for(tally):
            book.reach = Coverage(tally._replace(at=began_look), book.lead)
        return searched

    def _file(self, desk: _Desk, before: Sequence[_Book], visit: "Future[list[_Book]]") -> bool:
        if error := visit.exception():
            log.warning("%s gives no receipts: %s", desk.server.address, cause(error))
        now, books = time.monotonic(), [] if error else visit.result()
        if not any(book.notes for book in books):
            desk.rests_until = now + _SELDOM
        for original, book in zip(before, books):
            device = _mount_of(book.questions[0]).device
            if self._books.get(device) is original:  # or it has been forgotten, or has moved
                self._books[device] = book
                for question, notes in book.notes.items():
                    self._identities.file(question, notes)
                if book.covered:
                    self._identities.cover(device, book.covered)
        self._save_at = min(self._save_at, now + _SAVE_AFTER)
        return False
