"""Asks the planner's questions of the servers, in the background, and keeps the answers fresh."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Optional

from cachetools import TTLCache

from guestinit.brands.base import Brand
from guestinit.errors import HungError
from guestinit.model import (
    LEASE,
    OVERDUE,
    Finding,
    Identity,
    Mount,
    Question,
    Threat,
    Verdict,
    Witness,
)
from guestinit.nfs.candidate import Evidence, Knowledge
from guestinit.nfs.instance import has_signs
from guestinit.nfs.server import Server
from guestinit.runtime import child
from guestinit.runtime.backoff import in_proportion
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes import scribe
from guestinit.volumes.identities import Identities

IDLE_PROBE = 10  # seconds between probes of a server that is well
_MOST_AT_ONCE = 128
_MOST_A_SECOND = 15  # probes of silent servers, which must leave time to prove their successors
_SILENT_AFTER = 0.7  # seconds without an acknowledgement
_SOONEST, _SHARE = 0.3, 1 / 12  # the gap between probes of a silent server, by its silence
_QUICK = 0.5  # seconds for which routine probes may wait for each other
_CACHE_TIMEOUT = 0.7  # for the kernel to describe a file without its server


class _Target(NamedTuple):
    """Questions for one target are asked in turn, over one connection."""

    address: str
    port: int
    watching: bool


@dataclass
class _Progress:
    target: _Target
    due: float = 0  # 0 if it must be asked itself, and no other question can stand in for it
    routine: float = -1  # when it is due if nothing hurries it, and its server was quick
    asked: float = -math.inf  # when the last answered attempt began
    failing_since: Optional[float] = None
    connection: int = 0  # the count of the server's connections when it was last well


class _Probe(NamedTuple):
    target: _Target
    asked: Mapping[Question, _Progress]
    work: Callable[[], dict[Question, Finding]]


def _in_turn(probes: Sequence[_Probe]) -> list[dict[Question, Finding]]:
    """Leaves the rest once a server has been slow."""
    deadline, found = time.monotonic() + _QUICK, []
    for probe in probes:
        try:
            found.append(probe.work())
        except Exception as error:
            found.append(_unchecked(probe, error))
        if time.monotonic() > deadline:
            break
    return found


def _unchecked(probe: _Probe, error: BaseException) -> dict[Question, Finding]:
    detail = f"it cannot be checked: {cause(error)}"
    return dict.fromkeys(probe.asked, Finding(Verdict.REFUSED, detail, is_checked=False))


class Prober:
    def __init__(
        self,
        brand: Brand,
        identities: Identities,
        jobs: Jobs,
        reconnected: Callable[[Question, Identity], None],
        vouch_for: Callable[[str], None],
    ) -> None:
        """`reconnected` hears of a mount's server on each new connection: it may have restarted.
        `vouch_for` hears of its address then, and when it has been proven after a doubt."""
        self.findings: dict[Question, Finding] = {}
        self.doubted: dict[str, float] = {}  # addresses, and since when, until a probe has told
        self._brand = brand
        self._identities = identities
        self._jobs = jobs
        self._busy: set[_Target] = set()
        self._progress: dict[Question, _Progress] = {}
        self._targets: dict[_Target, dict[Question, _Progress]] = {}
        self._servers: dict[_Target, Server] = {}
        self._silent: dict[str, float] = {}  # addresses in use, and since when
        self._met: set[str] = set()  # the devices that have been asked about
        self._reconnected, self._vouch_for = reconnected, vouch_for
        # Each attempt would keep the mount busy while it waits.
        self._uncached: TTLCache[tuple[Mount, str], bool] = TTLCache(4096, 300)
        self._lock = threading.Lock()

    def pursue(self, questions: Sequence[Question]) -> None:
        """Makes these the standing questions, and drops the answers to any others."""
        self._progress = {
            q: self._progress.get(q) or _Progress(_Target(*q[:2], q.is_current)) for q in questions
        }
        self.findings = {q: found for q, found in self.findings.items() if q in self._progress}
        self._targets = defaultdict(dict)
        for question, progress in self._progress.items():
            self._targets[progress.target][question] = progress
        watched = {target.address for target in self._targets if target.watching}
        self.doubted = {address: at for address, at in self.doubted.items() if address in watched}

    def hurry(self, chosen: Callable[[Question], bool] = lambda _: True) -> None:
        for question, progress in self._progress.items():
            if chosen(question):
                progress.due = 0

    def hurry_after_network_change(self) -> None:
        """What was out of reach may be in reach now, and the other way round. At most one probe a
        second, since some guests' routes never stop changing."""
        for progress in self._progress.values():
            spacing = 1 if progress.failing_since is None else 0.2
            progress.due = min(progress.due, progress.asked + spacing)

    def hurry_the_stalled(self, mountpoints: Container[str]) -> None:
        """A server that is known to be silent is being asked often enough."""
        for question, progress in self._well():
            if question.mount and question.mount.mountpoint in mountpoints:
                progress.due = min(progress.due, time.monotonic())

    def doubt(self, addresses: Container[str]) -> None:
        now = time.monotonic()
        for question, progress in self._well():
            if question.address in addresses:
                progress.due = min(progress.due, self.doubted.setdefault(question.address, now))

    def forget(self, name: str) -> None:
        """After an action, even an answer that is on its way is out of date."""
        self.pursue([question for question in self._progress if question.name != name])

    def ask(self, act: bool = False) -> None:
        for target in self._servers.keys() - self._targets.keys() - self._busy:
            self._servers.pop(target).close()
            if target.watching:
                self._silent.pop(target.address, None)
        now, routine = time.monotonic(), []
        for target, asked in self._targets.items():
            if self._is_free(target) and any(each.due <= now for each in asked.values()):
                # A thread for each would be most of what an idle daemon costs.
                if all(each.due == each.routine for each in asked.values()):
                    routine.append(self._prepare(target, asked, now, act))
                else:
                    self._start([self._prepare(target, asked, now, act)], now)
        if routine:
            self._start(routine, now)

    def next_due(self) -> float:
        free = (asked for target, asked in self._targets.items() if self._is_free(target))
        return min((each.due for asked in free for each in asked.values()), default=math.inf)

    def is_answered(self, since: float) -> bool:
        return all(progress.asked >= since for progress in self._progress.values())

    def silent_since(self, mount: Mount) -> Optional[float]:
        failing = next((self._progress[q].failing_since for q in self._watching(mount)), None)
        return failing or self.doubted.get(mount.address)

    def unwell(self) -> set[str]:
        """The addresses in use that are in doubt, or have been found at fault."""
        failing = (q for q, each in self._progress.items() if each.failing_since is not None)
        return {*self.doubted, *(question.address for question in failing if question.is_current)}

    def is_proven(self, mount: Mount) -> bool:
        return any(self.findings[q].verdict is Verdict.SAME for q in self._watching(mount))

    def ask_now(self, questions: Sequence[Question]) -> Mapping[Question, Finding]:
        """For a worker. These are about one address that mounts might move to."""
        target = _Target(*questions[0][:2], watching=False)
        remembered = {question: self._identities.identity(question) for question in questions}
        evidence = cache(partial(self._brand.evidence, [q.mount for q in questions if q.mount]))
        return self._probe(target, Server(*target[:2]), remembered, evidence, _SILENT_AFTER)

    def idle_connections(self) -> Mapping[int, str]:
        """Descriptors that turn readable only when their server hangs up, with its address."""
        return {
            descriptor: target.address
            for target, server in self._servers.items()
            if target not in self._busy and (descriptor := server.fileno()) is not None
        }

    def close(self) -> None:
        self.pursue([])
        self.ask()

    def _is_free(self, target: _Target) -> bool:
        return target not in self._busy and len(self._busy) < _MOST_AT_ONCE

    def _suspect_the_others(self) -> None:
        """Servers often go together, and an idle mount would not tell us."""
        for _, progress in self._well():
            if progress.due < math.inf:
                progress.due = min(progress.due, progress.asked + 1)

    def _forget_proofs(self, mounts: Container[Optional[Mount]], before: float) -> None:
        """Their addresses have failed, and a server that has others may have lost those too."""
        if outdated := {
            question
            for question, progress in self._progress.items()
            if question.mount in mounts and not question.is_current
            if progress.failing_since is None and -math.inf < progress.asked < before
        }:
            self.pursue([question for question in self._progress if question not in outdated])

    def _well(self) -> Iterator[tuple[Question, _Progress]]:
        """The questions about mounts' own servers that no answer has yet found fault with."""
        asked = self._progress.items()
        return ((q, each) for q, each in asked if q.is_current and each.failing_since is None)

    def _watching(self, mount: Mount) -> Iterator[Question]:
        return (q for q in self.findings if q.mount == mount and q.is_current)

    def _may_rest(self, question: Question, progress: _Progress, server: Server) -> bool:
        is_proven = progress.connection == server.connections and progress.failing_since is None
        return question.is_followed and question.is_current and is_proven and progress.due > 0

    def _start(self, probes: Sequence[_Probe], now: float) -> None:
        def finish(outcome: "Future[list[dict[Question, Finding]]]") -> bool:
            error = outcome.exception()
            found = [_unchecked(each, error) for each in probes] if error else outcome.result()
            self._busy -= {probe.target for probe in probes}
            for probe in probes[len(found) :]:
                for progress in probe.asked.values():
                    progress.due, progress.routine = min(progress.due, now), -1
            news = [self._record(probe, now, findings) for probe, findings in zip(probes, found)]
            return any(news)

        self._jobs.start("probe", probes[0].target, partial(_in_turn, probes), finish)

    def _prepare(
        self, target: _Target, asked: Mapping[Question, _Progress], now: float, act: bool
    ) -> _Probe:
        self._busy.add(target)
        server = self._servers.setdefault(target, Server(target.address, target.port))
        failing = max(now - (progress.failing_since or now) for progress in asked.values())
        # Others' mounts can be many. While their server is well, they take turns.
        well = [q for q, progress in asked.items() if self._may_rest(q, progress, server)]
        resting = {*sorted(well, key=lambda question: asked[question].asked)[1:]}
        remembered = {q: self._identities.identity(q) for q in asked if q not in resting}
        server.keep_only(asked)
        for progress in asked.values():
            progress.due = math.inf
        is_way_back = all(q.mount and q.mount.first_address == q.address for q in asked)

        mounts = [question.mount for question in remembered if question.mount]
        silences = [self._silent.get(mount.address) for mount in mounts]
        since = max(filter(None, silences)) if mounts and all(silences) else None
        evidence = cache(partial(self._brand.evidence, mounts, since))
        # The wait grows as a fault lasts, for the sake of a long or lossy path. An address that is
        # known to be silent loses nothing by a short one, and is found sooner when it returns.
        timeout = in_proportion(failing, _SILENT_AFTER, 3, 1 / 2)
        if target.watching and target.address in self._silent:
            timeout = in_proportion(failing, _SOONEST, 3, _SHARE)
        elif target.watching and target.address in self.doubted:
            timeout -= OVERDUE  # for which the mount's own connection has waited

        def work() -> dict[Question, Finding]:
            with self._brand.reaching(target.address, act and is_way_back):
                found = self._probe(target, server, remembered, evidence, timeout)
            asleep = [q for q in found if q.is_current and found[q].threat is Threat.ASLEEP]
            threat = self._threat(remembered, failing) if asleep else Threat.NONE
            return found | {
                question: found[question]._replace(threat=threat) for question in asleep
            }

        return _Probe(target, asked, work)

    def _probe(
        self,
        target: _Target,
        server: Server,
        remembered: Mapping[Question, Optional[Identity]],
        evidence: Callable[[], Mapping[Mount, Identity]],
        timeout: float,
    ) -> dict[Question, Finding]:
        def evidence_for(question: Question) -> Optional[Identity]:
            return evidence().get(question.mount) if question.mount else None

        findings, silence = {}, None
        try:
            for question, identity in remembered.items():
                known = self._knowledge(question, identity, partial(evidence_for, question))
                findings[question] = finding = silence or server.answer(question, known, timeout)
                if finding.verdict is Verdict.SILENT and not server.has_answered:
                    silence = finding
        finally:
            if not target.watching:
                server.close()
        return findings

    def _knowledge(
        self, question: Question, notes: Optional[Identity], evidence: Evidence
    ) -> Knowledge:
        if (mount := question.mount) is None:
            return Knowledge(notes)
        known = Knowledge(notes, evidence, partial(self._cached, mount))

        def consult() -> Optional[Identity]:
            is_away = mount.address in self._silent or mount.address in self.doubted
            is_asked = mount.mountpoint and not is_away
            return scribe.consult(self._brand, question, known) if is_asked else None

        return known._replace(consult=consult)

    def _threat(self, asked: Mapping[Question, Optional[Identity]], silent_for: float) -> Threat:
        """Of a mount's own server, which has gone silent without resetting the connection."""
        clients = (notes.instance.client for notes in asked.values() if notes)
        if silent_for >= max([LEASE, *(client.lease for client in clients if client)]):
            return Threat.NONE
        # A change that has been answered since shows that it is waking, and is no reason to leave.
        found = filter(None, map(self.findings.get, asked))
        was_owed = any(finding.threat is Threat.MAY_WRITE for finding in found)
        mounts = [question.mount for question in asked if question.mount]
        is_owed = was_owed or self._brand.has_unanswered_change(mounts)
        return Threat.MAY_WRITE if is_owed else Threat.ASLEEP

    def _cached(self, mount: Mount, name: str) -> Optional[Witness]:
        with self._lock:
            if not mount.mountpoint or (mount, name) in self._uncached:
                return None
        try:
            task = f"describing {mount.mountpoint}/{name}"
            return child.call(task, _CACHE_TIMEOUT, self._brand.describe, mount, name)
        except HungError:
            with self._lock:
                self._uncached[mount, name] = True
            return None

    def _record(self, probe: _Probe, started: float, findings: Mapping[Question, Finding]) -> bool:
        """True if an answer has changed."""
        now, has_news = time.monotonic(), False
        server, asked = self._servers[probe.target], probe.asked
        failed: dict[Optional[Mount], Verdict] = {}  # just now, at their own address
        period = IDLE_PROBE
        if self._brand.probes_often:  # one a second in all
            period = min(sum(question.is_current for question in self._progress) or 1, IDLE_PROBE)
        routine = (now // period + 1) * period  # in step, so that the loop wakes once for all
        silences = (f for f in findings.values() if f.verdict is Verdict.SILENT)
        silence = None if server.has_answered else next(silences, None)
        doubted_at = self.doubted.get(server.address, math.inf)
        settles_doubt = probe.target.watching and started >= doubted_at
        for question, progress in asked.items():
            if self._progress.get(question) is not progress:
                continue
            finding = findings.get(question) or silence
            if finding is None:  # it rested, and must be proven again on a new connection
                is_proven = progress.connection == server.connections
                progress.due = min(progress.due, routine * is_proven)
                progress.routine = progress.due or -1
                continue
            if question.mount and question.name and finding.identity:
                listed, has_news = question.listed_export or question.export, True
                self._identities.learn(question.name, listed, finding.identity, question.mount)
            if question.mount and finding.instance and (question.name or not question.is_current):
                self._identities.learn_instance(question.mount, question.address, finding.instance)
            is_new = question.is_current and progress.connection != server.connections
            # One that rested may yet find an older copy there.
            is_awaited = len(findings) == len(asked) and self._may_await_reset(question.mount)
            if (is_awaited if is_new else settles_doubt) and finding.verdict is Verdict.SAME:
                self._vouch_for(question.address)
            if is_new and finding.verdict is Verdict.SAME:
                progress.connection = server.connections
                if notes := finding.identity or self._identities.identity(question):
                    self._reconnected(question, notes)
            finding = finding._replace(identity=None, instance=None) if question.mount else finding
            has_news |= self.findings.get(question) != finding
            self.findings[question] = finding
            was_well = question.is_current and progress.failing_since is None
            if was_well and not finding.verdict.is_acceptable:
                failed[question.mount] = finding.verdict
            self._schedule(question, finding.verdict, started, routine)
        self._met |= {question.mount.device for question in findings if question.mount}
        if settles_doubt or (silence and probe.target.watching):
            self.doubted.pop(server.address, None)
        if failed:
            self._forget_proofs(failed, started)
        if has_fallen_silent := Verdict.SILENT in failed.values():
            self._suspect_the_others()
        if not silence and any(question.is_current for question in asked):
            self._silent.pop(server.address, None)
        elif silence and has_fallen_silent:
            self._silent[server.address] = started
            self._gather_ahead(asked, started)
        return has_news

    def _gather_ahead(self, questions: Iterable[Question], since: float) -> None:
        """A server that cannot be known again by its signs will be asked for the open files."""
        notes = map(self._identities.identity, questions)
        if not all(each and has_signs(each.instance) for each in notes):
            gather = partial(self._brand.evidence, [], since)
            self._jobs.start("evidence", None, gather, lambda _: False)

    def _may_await_reset(self, mount: Optional[Mount]) -> bool:
        """Not at its first proof, unless a move was cut short. Vouching for its address could then
        only undo a stranger's reset that has come since."""
        return bool(mount and (mount.torn or mount.device in self._met))

    def _schedule(self, question: Question, verdict: Verdict, asked: float, routine: float) -> None:
        """When to ask it again, after this answer."""
        now, progress, well = time.monotonic(), self._progress[question], verdict.is_acceptable
        progress.failing_since = None if well else progress.failing_since or asked
        progress.asked = asked
        lasted = now - (progress.failing_since or now)
        if well and question.is_current:
            due = routine
            progress.routine = due if now < asked + _QUICK else -1
        elif verdict is Verdict.SILENT:
            least = max(_SOONEST, len(self._servers) / _MOST_A_SECOND)
            due = asked + in_proportion(lasted, least, 5, _SHARE)
        else:
            due = now + (2 if well else in_proportion(lasted, 1, 15))
        progress.due = min(progress.due, due)  # it may have been hurried meanwhile
