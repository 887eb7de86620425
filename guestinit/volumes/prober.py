"""Asks the planner's questions of the servers, in the background, and keeps the answers fresh."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Optional

from cachetools import TTLCache

from guestinit.brands.base import Brand
from guestinit.errors import HungError
from guestinit.model import Finding, Identity, Mount, Question, Verdict, Witness
from guestinit.nfs.server import Server
from guestinit.runtime import child
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes.identities import Identities

IDLE_PROBE = 10  # seconds between looks at a server that is well
_MOST_AT_ONCE = 128
_MOST_A_SECOND = 15  # looks at silent servers, which must leave time to prove their successors
_CACHE_TIMEOUT = 0.7  # for the kernel to describe a file without its server


class _Line(NamedTuple):
    """Questions on one line are asked in turn, over one connection."""

    address: str
    port: int
    watching: bool


@dataclass
class _Progress:
    due: float = 0
    asked: float = -math.inf  # when the last answered attempt began
    failing_since: Optional[float] = None
    connection: int = 0  # the count of the server's connections when it was last well


def _clamp(least: float, value: float, most: float) -> float:
    return max(least, min(value, most))


def _next_routine(now: float) -> float:
    return (now // IDLE_PROBE + 1) * IDLE_PROBE  # in step, so that the loop wakes once for all


class Prober:
    def __init__(
        self,
        brand: Brand,
        identities: Identities,
        wake: Callable[[], None],
        reconnected: Callable[[Question, Identity], None],
    ) -> None:
        """`reconnected` hears of a mount's server on each new connection: it may have restarted."""
        self.findings: dict[Question, Finding] = {}
        self._brand = brand
        self._identities = identities
        self._jobs = Jobs(wake)
        self._progress: dict[Question, _Progress] = {}
        self._servers: dict[_Line, Server] = {}
        self._changed = False
        self._next_due = math.inf
        self._reconnected = reconnected
        # Each attempt would keep the mount busy while it waits.
        self._uncached: TTLCache[tuple[Mount, str], bool] = TTLCache(4096, 300)
        self._lock = threading.Lock()

    def pursue(self, questions: Sequence[Question]) -> None:
        """Makes these the standing questions, and drops the answers to any others."""
        self._progress = {q: self._progress.get(q) or _Progress() for q in questions}
        self.findings = {q: found for q, found in self.findings.items() if q in self._progress}
        self._next_due = 0

    def hurry(self, chosen: Callable[[Question], bool] = lambda _: True) -> None:
        for question, progress in self._progress.items():
            if chosen(question):
                progress.due = self._next_due = 0

    def hurry_after_network_change(self) -> None:
        """What was out of reach may be in reach now, and the other way round. At most one look a
        second, since some guests' routes never stop changing."""
        for progress in self._progress.values():
            spacing = 1 if progress.failing_since is None else 0.2
            progress.due = min(progress.due, progress.asked + spacing)
        self._next_due = 0

    def hurry_the_stalled(self, mountpoints: Container[str]) -> None:
        """A server that is known to be silent is being asked often enough."""
        self.hurry(
            lambda question: (
                bool(question.mount and question.mount.mountpoint in mountpoints)
                and question.is_current
                and self._progress[question].failing_since is None
            )
        )

    def forget(self, name: str) -> None:
        """After an action, even an answer that is on its way is out of date."""
        self.pursue([question for question in self._progress if question.name != name])

    def collect(self) -> bool:
        """Whether an answer has changed."""
        self._changed = False
        if self._jobs.collect():
            self._next_due = 0
        return self._changed

    def ask(self) -> None:
        now = time.monotonic()
        if now < self._next_due:
            return
        lines: dict[_Line, list[Question]] = defaultdict(list)
        for question in self._progress:
            lines[_Line(question.address, question.port, question.is_current)].append(question)
        for line in [
            line for line in self._servers if line not in lines and line not in self._jobs
        ]:
            self._servers.pop(line).close()
        self._next_due = math.inf
        for line, questions in lines.items():
            due = min(self._progress[question].due for question in questions)
            if line in self._jobs or len(self._jobs) >= _MOST_AT_ONCE:
                continue
            if due > now:
                self._next_due = min(self._next_due, due)
            else:
                self._start(line, questions, now)

    def next_due(self) -> float:
        return self._next_due

    def is_answered(self, since: float) -> bool:
        return all(progress.asked >= since for progress in self._progress.values())

    def silent_since(self, mount: Mount) -> Optional[float]:
        return next((self._progress[q].failing_since for q in self._watching(mount)), None)

    def is_proven(self, mount: Mount) -> bool:
        return any(self.findings[q].verdict is Verdict.SAME for q in self._watching(mount))

    def idle_connections(self) -> Mapping[int, str]:
        """Descriptors that turn readable only when their server hangs up, with its address."""
        return {
            descriptor: line.address
            for line, server in self._servers.items()
            if line not in self._jobs and (descriptor := server.fileno()) is not None
        }

    def close(self) -> None:
        self.pursue([])
        self.ask()

    def _suspect_the_others(self) -> None:
        """Servers often go together, and an idle mount would not tell us."""
        for question, progress in self._progress.items():
            if question.is_current and progress.failing_since is None and progress.due < math.inf:
                progress.due = min(progress.due, progress.asked + 1)

    def _watching(self, mount: Mount) -> Iterator[Question]:
        return (q for q in self.findings if q.mount == mount and q.is_current)

    def _start(self, line: _Line, questions: list[Question], now: float) -> None:
        server = self._servers.setdefault(line, Server(line.address, line.port))
        asked = {question: self._progress[question] for question in questions}
        # Quick to suspect, and more patient as it lasts, for the sake of a long or lossy path.
        failing = max(now - (progress.failing_since or now) for progress in asked.values())
        remembered = {question: self._identities.identity(question) for question in questions}
        for progress in asked.values():
            progress.due = math.inf
        work = partial(self._probe, line, server, remembered, _clamp(0.7, failing / 8, 3))
        self._jobs.start(line, work, partial(self._record, server, asked, now))

    def _probe(
        self,
        line: _Line,
        server: Server,
        remembered: Mapping[Question, Optional[Identity]],
        timeout: float,
    ) -> dict[Question, Finding]:
        mounts = [question.mount for question in remembered if question.mount]
        evidence = cache(partial(self._brand.evidence, mounts))

        def evidence_for(question: Question) -> Optional[Identity]:
            return evidence().get(question.mount.device) if question.mount else None

        findings, silence = {}, None
        try:
            for question, identity in remembered.items():
                cached = partial(self._cached, question.mount) if question.mount else None
                findings[question] = finding = silence or server.answer(
                    question, identity, partial(evidence_for, question), timeout, cached
                )
                if finding.verdict is Verdict.SILENT and not server.has_answered:
                    silence = finding
        finally:
            if not line.watching:
                server.close()
        return findings

    def _cached(self, mount: Mount, name: str) -> Optional[Witness]:
        with self._lock:
            if not mount.mountpoint or (mount, name) in self._uncached:
                return None
        try:
            task = f"describing {mount.mountpoint}/{name}"
            return child.call(partial(self._brand.describe, mount, name), _CACHE_TIMEOUT, task)
        except HungError:
            with self._lock:
                self._uncached[mount, name] = True
            return None

    def _record(
        self,
        server: Server,
        asked: Mapping[Question, _Progress],
        started: float,
        outcome: "Future[dict[Question, Finding]]",
    ) -> None:
        now = time.monotonic()
        if error := outcome.exception():
            failure = Finding(Verdict.REFUSED, f"it cannot be checked: {cause(error)}")
            findings = dict.fromkeys(asked, failure)
        else:
            findings = outcome.result()
        has_fallen_silent = False
        for question, progress in asked.items():
            if self._progress.get(question) is not progress:
                continue
            finding = findings[question]
            if question.mount and question.name and finding.identity:
                self._identities.learn(
                    question.name, question.export, finding.identity, question.mount
                )
            is_new = question.is_current and progress.connection != server.connections
            if is_new and finding.verdict is Verdict.SAME:
                progress.connection = server.connections
                if notes := finding.identity or self._identities.identity(question):
                    self._reconnected(question, notes)
            self._changed |= self.findings.get(question) != finding
            self.findings[question] = finding
            well = finding.verdict.is_acceptable
            if finding.verdict is Verdict.SILENT and question.is_current:
                has_fallen_silent |= progress.failing_since is None
            progress.failing_since = None if well else progress.failing_since or started
            progress.asked = started
            lasted = now - (progress.failing_since or now)
            if well and question.is_current:
                due = _next_routine(now)
            elif finding.verdict is Verdict.SILENT:
                due = started + _clamp(0.3, max(lasted / 4, len(self._servers) / _MOST_A_SECOND), 5)
            else:
                due = now + (2 if well else _clamp(1, lasted / 4, 15))
            progress.due = min(progress.due, due)  # it may have been hurried meanwhile
        if has_fallen_silent:
            self._suspect_the_others()
