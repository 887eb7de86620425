"""Takes receipts from each mount's server while this guest changes its files.

It has connections of its own, since a commit can be slow and must not pass for a silent server.
"""

import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Callable, NamedTuple, Optional

from guestinit.brands.base import Brand
from guestinit.errors import GuestinitError
from guestinit.model import Finding, Identity, Mount, Question, Verdict, Writes
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.receipts import Effort, has_news, settled, times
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
_NEARBY, _OPEN, _FAR = Effort(pages=4), Effort(in_open_files=True), Effort(pages=128)
_COMPARISON = Effort(_NEARBY.pages, in_open_files=True, is_afresh=True)

_Place = tuple[str, int]  # an address and a port


class _Uncommitted(NamedTuple):
    """Files' times that the kernel has yet to make stable."""

    times: Mapping[bytes, int]
    writes: Writes
    seen: float


@dataclass
class _Book:
    """The mounts of one file system. A receipt from any of them serves for all."""

    questions: list[Question]  # the one that last had news first
    explained: int = 0  # the kernel's count of changes, as far as receipts show them
    looked: float = -math.inf
    had_news: float = -math.inf
    afresh_at: float = 0
    searches_at: float = 0  # where there is no count to tell of a change
    had_written: bool = False  # by the last look, so that one more is due
    uncommitted: Optional[_Uncommitted] = None


@dataclass
class _Desk:
    """One server's."""

    server: Server
    books: list[_Book]
    rests_until: float = 0
    spent_until: float = -math.inf  # when its searches will have been paid for

    def savings(self, now: float) -> float:
        return min((now - self.spent_until) * _SEARCH_SHARE, _MOST_SAVED)


class _Errand(NamedTuple):
    book: _Book
    questions: Sequence[Question]
    efforts: Sequence[Optional[Effort]]  # in turn, until one brings news
    explains: int  # the count of changes that is dealt with, even if none does
    changes: int
    has_written: bool  # since the last look, for all we know
    is_amid_writes: bool  # and before that one too


@dataclass
class _Outcome:
    notes: dict[Question, Identity]
    news: Optional[Question] = None
    searched: float = 0  # seconds
    writes: Optional[Writes] = None  # just afterwards, where we may not commit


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


def _settle(
    book: _Book, taken: dict[Question, Identity], writes: Writes, now: float, has_written: bool
) -> None:
    """Marks the times that the kernel has committed since an earlier look, and awaits the rest."""
    if awaited := book.uncommitted:
        if not writes.has_committed(awaited.writes) and now < awaited.seen + _WRITTEN_BACK:
            return
        for question, notes in taken.items():
            taken[question] = notes._replace(receipts=settled(notes.receipts, awaited.times))
    files = (each for notes in taken.values() for each in notes.receipts)
    rest = {each.handle: each.changed for each in files if each.stable != each.changed}
    book.uncommitted = (
        _Uncommitted(rest, writes, now) if rest and (awaited or has_written) else None
    )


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
            desk.books = []
        for device, questions in wanted.items():
            book = self._books.setdefault(device, _Book([]))
            if {*book.questions} != {*questions}:
                book.questions, book.afresh_at = questions, 0
            place = questions[0].address, questions[0].port
            self._desks.setdefault(place, _Desk(Server(*place), [])).books.append(book)

    def forget(self, device: str) -> None:
        """Even receipts that are on their way are out of date."""
        gone = self._books.pop(device, None)
        for desk in self._desks.values():
            desk.books = [book for book in desk.books if book is not gone]

    def start(self) -> None:
        now = time.monotonic()
        for place, desk in [*self._free_desks()]:
            if not desk.books:
                self._desks.pop(place).server.close()
            elif self._due(desk) <= now:
                errands = [*filter(None, (self._errand(desk, book, now) for book in desk.books))]
                desk.server.keep_only({q for book in desk.books for q in book.questions})
                work = partial(self._run, desk.server, errands)
                self._jobs.start("receipts", place, work, partial(self._finish, desk, errands, now))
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

    def _changes(self, book: _Book) -> Optional[int]:
        """None where the kernel keeps no count that we can see."""
        mounts = [*map(_mount_of, book.questions)]
        return self._brand.insight.changes(mounts[0]) if any(m.mode == "rw" for m in mounts) else 0

    def _due(self, desk: _Desk) -> float:
        return max(
            desk.rests_until, min([desk.server.signs.renews_at, *map(self._due_for, desk.books)])
        )

    def _due_for(self, book: _Book) -> float:
        if book.uncommitted or book.had_written:
            return book.looked + _OFTEN
        if (changes := self._changes(book)) is None:
            quiet = book.looked - book.had_news
            return min(book.afresh_at, book.looked + in_proportion(quiet, _OFTEN, _SELDOM))
        return book.afresh_at if changes == book.explained else book.looked + _OFTEN

    def _errand(self, desk: _Desk, book: _Book, now: float) -> Optional[_Errand]:
        changes, glance = self._changes(book), Effort(is_afresh=now >= book.afresh_at)
        has_written = changes != book.explained
        written = has_written, has_written and book.had_written
        errand = _Errand(book, book.questions, [glance], book.explained, changes or 0, *written)
        if now < self._due_for(book):
            is_lapsing = now >= desk.server.signs.renews_at
            return errand._replace(efforts=[None]) if is_lapsing else None
        if changes is None:
            searches = [_NEARBY] if now >= book.searches_at else []
            return errand._replace(efforts=[glance, *searches, *[_FAR] * glance.is_afresh])
        # The count lags, so just after news it may tell of changes that the receipts have.
        is_in_doubt = now < book.had_news + 2 * _OFTEN
        if changes != book.explained and desk.savings(now) > _MOST_SAVED / 2 * is_in_doubt:
            return errand._replace(efforts=[glance, _NEARBY, _OPEN, _FAR], explains=changes)
        return errand._replace(explains=changes) if is_in_doubt else errand

    def _run(self, server: Server, errands: Sequence[_Errand]) -> list[_Outcome]:
        mounts = [_mount_of(question) for errand in errands for question in errand.questions]
        kernel, outcomes = cache(partial(self._brand.insight.evidence, mounts)), []
        for errand in errands:
            try:
                outcomes.append(self._attend(server, errand, lambda q: kernel().get(_mount_of(q))))
            except SilentError:  # the prober will tell of that
                break
        delegated = [mount for mount in mounts if _may_be_delegated(self._brand, mount)]
        writes = self._brand.insight.writes(delegated) if delegated else {}
        for errand, outcome in zip(errands, outcomes):
            outcome.writes = writes.get(_mount_of(errand.questions[0]))
        if not any(errand.is_amid_writes for errand in errands):
            self._brand.insight.has_unanswered_change(mounts)  # which learns from each calm moment
        return outcomes

    def _attend(
        self, server: Server, errand: _Errand, evidence: Callable[[Question], Optional[Identity]]
    ) -> _Outcome:
        outcome = _Outcome({})
        for effort, question in itertools.product(errand.efforts, errand.questions):
            if outcome.news and not (effort and effort.is_afresh):  # which is for each of them
                break
            notes = outcome.notes.get(question) or self._identities.identity(question)
            known, began = Knowledge(notes, partial(evidence, question)), time.monotonic()
            try:
                fresh = _take(self._brand, server, question, known, effort)
            except SilentError:
                raise
            except GuestinitError:
                continue
            if effort is not errand.efforts[0]:
                outcome.searched += time.monotonic() - began
            if fresh:
                outcome.notes[question] = fresh
            if fresh and notes and has_news(notes.receipts, fresh.receipts):
                outcome.news = question
        return outcome

    def _finish(
        self, desk: _Desk, errands: Sequence[_Errand], began: float, done: "Future[list[_Outcome]]"
    ) -> bool:
        if error := done.exception():
            log.warning("%s gives no receipts: %s", desk.server.address, cause(error))
        now, outcomes = time.monotonic(), [] if error else done.result()
        searched = sum(outcome.searched for outcome in outcomes)
        desk.spent_until = now - (desk.savings(now) - searched) / _SEARCH_SHARE
        # A slow server is asked less often, and one that gives nothing seldom.
        is_fruitless = not any(outcome.notes for outcome in outcomes)
        desk.rests_until = now + (_SELDOM if is_fruitless else now - began - searched)
        for errand, outcome in zip(errands, outcomes):
            self._file(errand, outcome, began)
        self._save_at = min(self._save_at, now + _SAVE_AFTER)
        return False

    def _file(self, errand: _Errand, outcome: _Outcome, began: float) -> None:
        book = errand.book
        if self._books.get(_mount_of(errand.questions[0]).device) is not book:
            return
        if outcome.writes and outcome.notes and errand.efforts[0]:
            _settle(book, outcome.notes, outcome.writes, began, errand.has_written)
        for question, notes in outcome.notes.items():
            self._identities.file(question, notes)
        if (glance := errand.efforts[0]) and book.questions is errand.questions:
            book.looked = began
            book.had_written = errand.has_written and errand.changes > 0
            if _NEARBY in errand.efforts and not outcome.news:
                book.searches_at = began + in_proportion(began - book.had_news, _OFTEN, _BLINDLY)
            book.afresh_at = began + _AFRESH if glance.is_afresh else book.afresh_at
            book.explained = errand.changes if outcome.news else errand.explains
            if outcome.news:
                book.had_news = began
                book.questions = sorted(book.questions, key=lambda q: q != outcome.news)
