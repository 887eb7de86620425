"""Asks the planner's questions of the servers, in the background, and keeps the answers fresh."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import NamedTuple, Optional

from cachetools import TTLCache

from guestinit.brands.base import Brand
from guestinit.errors import HungError
from guestinit.model import LEASE, Finding, Identity, Mount, Question, Threat, Verdict, Witness
from guestinit.nfs.arrears import Arrears
from guestinit.nfs.candidate import Evidence, Knowledge
from guestinit.nfs.instance import has_signs
from guestinit.nfs.server import Server
from guestinit.plan.health import SILENT_AFTER, Event, Health, Inquiry, State, heard
from guestinit.runtime import child
from guestinit.runtime.backoff import next_beat
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes import scribe
from guestinit.volumes.identities import Identities
from guestinit.volumes.memories import Memories

IDLE_PROBE = 10  # seconds between probes of a server that is well
_MOST_AT_ONCE = 128
_CACHE_TIMEOUT = 0.7  # for the kernel to describe a file without its server

_Findings = dict[Question, Finding]


class _Target(NamedTuple):
    """Questions for one target are asked in turn, over one connection."""

    address: str
    port: int
    watching: bool


class _Probe(NamedTuple):
    target: _Target
    questions: Sequence[Question]
    started: float


class Prober:
    def __init__(
        self,
        brand: Brand,
        identities: Identities,
        jobs: Jobs,
        reconnected: Callable[[Question, Identity], None],
        vouch_for: Callable[[str, float], None],
    ) -> None:
        """`reconnected` hears of a mount's server on each new connection: it may have restarted.
        `vouch_for` hears of its address then, and when it has been proven after a doubt."""
        self.findings: _Findings = {}
        self._brand = brand
        self._identities = identities
        self._jobs = jobs
        self._healths: dict[str, Health] = {}  # of the addresses in use
        self._inquiries: dict[Question, Inquiry] = {}
        self._targets: dict[_Target, list[Question]] = {}
        self._servers: dict[_Target, Server] = {}
        self._met: set[str] = set()  # the devices that have been asked about
        self._reconnected, self._vouch_for = reconnected, vouch_for
        # Each attempt would keep the mount busy while it waits.
        self._uncached: TTLCache[tuple[Mount, str], bool] = TTLCache(4096, 300)
        self._lock, self._heard = threading.Lock(), threading.Condition()

    def pursue(self, questions: Sequence[Question]) -> None:
        """Makes these the standing questions, and drops the answers to any others."""
        self._inquiries = {q: self._inquiries.get(q) or Inquiry() for q in questions}
        self.findings = {q: found for q, found in self.findings.items() if q in self._inquiries}
        self._targets = defaultdict(list)
        for question in self._inquiries:
            self._targets[_Target(*question[:2], question.is_current)].append(question)
        self._healths = {t.address: self.health(t.address) for t in self._targets if t.watching}

    def hurry(self, chosen: Callable[[Question], bool] = lambda _: True) -> None:
        self._inquiries |= {q: each.owed() for q, each in self._inquiries.items() if chosen(q)}

    def hurry_after_network_change(self) -> None:
        """What was out of reach may be in reach now, and the other way round. At most one probe a
        second, since some guests' routes never stop changing."""
        for question, inquiry in self._inquiries.items():
            self._inquiries[question] = inquiry.spaced(1 if inquiry.is_well else 0.2)

    def hurry_the_stalled(self, mountpoints: Container[str]) -> None:
        """A server that is known to be silent is being asked often enough."""
        for question, inquiry in self._well().items():
            if question.mount and question.mount.mountpoint in mountpoints:
                self._inquiries[question] = inquiry.by(time.monotonic())

    def doubt(self, addresses: Container[str]) -> None:
        now = time.monotonic()
        for question, inquiry in self._well().items():
            if question.address in addresses:
                self._tell(question.address, Event.MISSED_CALL, now)
                self._inquiries[question] = inquiry.by(now)

    def forget(self, name: str) -> None:
        """After an action, even an answer that is on its way is out of date."""
        down = {at: health for at, health in self._healths.items() if health.state is State.DOWN}
        self.pursue([question for question in self._inquiries if question.name != name])
        self._healths |= down  # until the next plan has said which are still in use

    def ask(self, act: bool = False) -> None:
        for target in self._servers.keys() - self._targets.keys():
            if target not in self._jobs.running("probe"):
                self._servers.pop(target).close()
        now = time.monotonic()
        for target, questions in self._targets.items():
            if self._due(target) <= now:
                probe = _Probe(target, questions, now)
                work = self._prepare(probe, act)
                self._jobs.start("probe", target, work, partial(self._finish, probe))

    def next_due(self) -> float:
        return min(map(self._due, self._targets), default=math.inf)

    def is_answered(self, since: float) -> bool:
        times = (inquiry.asked for inquiry in self._inquiries.values())
        return all(asked is not None and asked >= since for asked in times)

    def health(self, address: str) -> Health:
        return self._healths.get(address) or Health()

    def suspects(self) -> dict[str, float]:
        """The addresses in doubt, and since when."""
        return {at: each.since for at, each in self._healths.items() if each.state is State.SUSPECT}

    def unwell(self) -> set[str]:
        """The addresses in use that are in doubt, or have failed any of their mounts."""
        failing = (q for q, inquiry in self._inquiries.items() if not inquiry.is_well)
        return {*self.suspects(), *(q.address for q in failing if q.is_current)}

    def silent_since(self, mount: Mount) -> Optional[float]:
        began = next((self._inquiries[q].fault_began for q in self._watching(mount)), None)
        return began or self.suspects().get(mount.address)

    def is_proven(self, mount: Mount) -> bool:
        return any(self.findings[q].verdict is Verdict.SAME for q in self._watching(mount))

    def ask_now(self, questions: Sequence[Question]) -> Mapping[Question, Finding]:
        """For a worker. These are about one address that mounts might move to."""
        target = _Target(*questions[0][:2], watching=False)
        remembered = {question: self._identities.identity(question) for question in questions}
        evidence = cache(
            partial(self._brand.insight.evidence, [q.mount for q in questions if q.mount])
        )
        return self._probe(target, Server(*target[:2]), remembered, evidence, SILENT_AFTER)

    def idle_connections(self) -> Mapping[int, str]:
        """Descriptors that turn readable only when their server hangs up, with its address."""
        busy = self._jobs.running("probe")
        return {
            descriptor: target.address
            for target, server in self._servers.items()
            if target not in busy and (descriptor := server.fileno()) is not None
        }

    def close(self) -> None:
        self.pursue([])
        self.ask()

    def _tell(self, address: str, event: Event, at: float) -> None:
        if health := self._healths.get(address):
            self._healths[address] = health.after(event, at)
            with self._heard:
                self._heard.notify_all()

    def _due(self, target: _Target) -> float:
        busy = self._jobs.running("probe")
        if target in busy or len(busy) >= _MOST_AT_ONCE:
            return math.inf
        times = (self._inquiries[question].due for question in self._targets[target])
        return min((due for due in times if due is not None), default=math.inf)

    def _well(self) -> dict[Question, Inquiry]:
        """The questions about mounts' own servers that no answer has yet found fault with."""
        return {q: each for q, each in self._inquiries.items() if q.is_current and each.is_well}

    def _watching(self, mount: Mount) -> Iterable[Question]:
        return (q for q in self.findings if q.mount == mount and q.is_current)

    # Asking

    def _prepare(self, probe: _Probe, act: bool) -> Callable[[], _Findings]:
        target, questions, now = probe
        server = self._servers.setdefault(target, Server(target.address, target.port))
        inquiries = {question: self._inquiries[question] for question in questions}
        self._inquiries |= {question: inquiry.sent() for question, inquiry in inquiries.items()}
        server.keep_only(inquiries)
        resting = _resting(inquiries, server)
        remembered = {q: self._identities.identity(q) for q in questions if q not in resting}
        is_way_back = all(q.mount and q.mount.first_address == q.address for q in questions)

        mounts = [question.mount for question in remembered if question.mount]
        evidence = cache(
            partial(self._brand.insight.evidence, mounts, self._all_down_since(mounts))
        )
        failing = max(inquiry.failing_for(now) for inquiry in inquiries.values())
        health = self.health(target.address) if target.watching else Health()
        timeout = health.timeout(failing, has_connected=server.connections > 0)

        def work() -> _Findings:
            with self._brand.reaching(target.address, act and is_way_back):
                found = self._probe(target, server, remembered, evidence, timeout)
            asleep = [q for q in found if q.is_current and found[q].threat is Threat.ASLEEP]
            threat = self._threat(remembered, failing) if asleep else Threat.NONE
            return found | {q: found[q]._replace(threat=threat) for q in asleep}

        return work

    def _all_down_since(self, mounts: Sequence[Mount]) -> Optional[float]:
        healths = [self.health(mount.address) for mount in mounts]
        is_down = all(health.state is State.DOWN for health in healths)
        return max((health.since for health in healths), default=None) if is_down else None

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

        memories = Memories(self._brand, [q.mount for q in remembered if q.mount])
        findings, silence, behind = {}, None, dict[Optional[str], Finding]()
        try:
            for question, identity in remembered.items():
                known = self._knowledge(
                    question, identity, partial(evidence_for, question), memories
                )
                device = question.mount.device if question.mount else None
                finding = silence or behind.get(device) or server.answer(question, known, timeout)
                findings[question] = finding
                # That is true of the whole file system, and dear to find out.
                if finding.verdict is Verdict.BEHIND and device and not target.watching:
                    behind[device] = finding
                if finding.verdict is Verdict.SILENT and not server.has_answered:
                    silence = finding
        finally:
            if not target.watching:
                server.close()
        return findings

    def _knowledge(
        self, question: Question, notes: Optional[Identity], evidence: Evidence, memories: Memories
    ) -> Knowledge:
        if (mount := question.mount) is None:
            return Knowledge(notes)
        known = Knowledge(notes, evidence, partial(self._cached, mount), shown=memories.shown)

        def is_heard() -> bool:
            return self.health(mount.address).state is not State.UNKNOWN

        def consult() -> Optional[Identity]:
            if question.rescue:  # its own probe began sooner, and is likely to meet silence
                with self._heard:
                    self._heard.wait_for(is_heard, SILENT_AFTER)
            is_asked = mount.mountpoint and not self.health(mount.address).is_away
            return scribe.consult(self._brand, question, known) if is_asked else None

        def arrears() -> Optional[Arrears]:
            if (tally := self._brand.insight.tally(mount)) is None:
                return None
            covered, receipts = self._identities.receipts_of(mount.device)
            return Arrears(covered, tally._replace(writes=memories.writes()[mount]), receipts)

        memory = partial(memories.of, mount, question.rescue)
        return known._replace(
            consult=consult, rescue=question.rescue, memory=memory, arrears=arrears
        )

    def _threat(self, asked: Mapping[Question, Optional[Identity]], silent_for: float) -> Threat:
        """Of a mount's own server, which has gone silent without resetting the connection."""
        clients = (notes.instance.client for notes in asked.values() if notes)
        if silent_for >= max([LEASE, *(client.lease for client in clients if client)]):
            return Threat.NONE
        # A change that has been answered since shows that it is waking, and is no reason to leave.
        found = filter(None, map(self.findings.get, asked))
        was_owed = any(finding.threat is Threat.MAY_WRITE for finding in found)
        mounts = [question.mount for question in asked if question.mount]
        is_owed = was_owed or self._brand.insight.has_unanswered_change(mounts)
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

    # Taking the answers in

    def _finish(self, probe: _Probe, outcome: "Future[_Findings]") -> bool:
        """True if an answer has changed."""
        server = self._servers[probe.target]
        found = _findings(probe, outcome)
        is_right = any(finding.verdict is Verdict.SAME for finding in found.values())
        silences = (finding for finding in found.values() if finding.verdict is Verdict.SILENT)
        silence = None if server.has_answered else next(silences, None)  # of the host itself
        # A question that was dropped and raised again meanwhile is not out.
        out = [q for q in probe.questions if q in self._inquiries and self._inquiries[q].is_out]
        answers = {q: finding for q in out if (finding := found.get(q) or silence)}
        if probe.target.watching:
            answers = {q: self._with_its_fate(q, f, is_right) for q, f in answers.items()}
        failed = {
            question.mount: finding.verdict
            for question, finding in answers.items()
            if question.is_current and self._inquiries[question].is_well
            if not finding.verdict.is_acceptable
        }
        news = [self._learn(probe, *answer, len(found)) for answer in answers.items()]
        self._met |= {question.mount.device for question in found if question.mount}
        self._schedule(probe, out, answers)
        if failed:
            self._forget_proofs(failed, probe.started)
        if has_fallen_silent := Verdict.SILENT in failed.values():
            self._suspect_the_others()
        if silence and has_fallen_silent:
            self._tell(server.address, Event.SILENCE, probe.started)
            self._gather_ahead(probe.questions, probe.started)
        elif probe.target.watching and not silence:
            self._tell(server.address, heard(found.values()), probe.started)
            # A relay has connections of its own, and needs a proof that is later than those. A
            # volume that is back with new handles counts too, once the plan opens its fence.
            verdicts = {finding.verdict for finding in answers.values()}
            is_clear = Verdict.SAME in verdicts or verdicts == {Verdict.DIFFERENT}
            if self._brand.relay and is_clear and not any(self._inquiries[q].is_owed for q in out):
                self._vouch_for(server.address, probe.started)
        return any(news)

    def _with_its_fate(self, question: Question, finding: Finding, is_right: bool) -> Finding:
        """A mount that the right server has disowned stays dead once that server has gone."""
        was_dead = (before := self.findings.get(question)) and before.is_dead
        is_dead = was_dead or (is_right and finding.verdict is Verdict.DIFFERENT)
        return finding._replace(is_dead=is_dead and not finding.verdict.is_acceptable)

    def _learn(self, probe: _Probe, question: Question, finding: Finding, asked: int) -> bool:
        """Keeps one of the `asked` answers, and says whether it is news."""
        mount, has_news = question.mount, False
        if mount and question.name and finding.identity:
            listed, has_news = question.listed_export or question.export, True
            self._identities.learn(question.name, listed, finding.identity, mount)
        if mount and finding.instance and (question.name or not question.is_current):
            self._identities.learn_instance(mount, question.address, finding.instance)
        if question.is_current and finding.verdict is Verdict.SAME:
            self._welcome(probe, question, finding, is_whole=asked == len(probe.questions))
        finding = finding._replace(identity=None, instance=None) if mount else finding
        before, inquiry = self.findings.get(question), self._inquiries[question]
        self._inquiries[question] = inquiry = inquiry.noting(before, finding, probe.started)
        finding = finding._replace(has_lasted=inquiry.has_lasted(probe.started))
        has_news |= before != finding
        self.findings[question] = finding
        return has_news

    def _welcome(self, probe: _Probe, question: Question, proof: Finding, is_whole: bool) -> None:
        """A mount's own server has proved itself, perhaps after a doubt or on a new connection."""
        inquiry, connection = self._inquiries[question], self._servers[probe.target].connections
        if inquiry.connection == connection:
            health = self.health(question.address)
            if health.state is State.SUSPECT and probe.started >= health.since:
                self._vouch_for(question.address, probe.started)
            return
        # A mount that rested may yet find an older copy there.
        if is_whole and self._may_await_reset(question.mount):
            self._vouch_for(question.address, probe.started)
        self._inquiries[question] = inquiry._replace(connection=connection)
        if notes := proof.identity or self._identities.identity(question):
            self._reconnected(question, notes)

    def _schedule(self, probe: _Probe, out: Sequence[Question], answers: _Findings) -> None:
        now, period = time.monotonic(), IDLE_PROBE
        if not self._brand.insight.stalls:  # so one a second in all
            period = min(sum(question.is_current for question in self._inquiries) or 1, IDLE_PROBE)
        routine = next_beat(now, period)
        turn = routine if probe.target.watching else None
        for question in out:
            inquiry = self._inquiries[question]
            self._inquiries[question] = (
                inquiry.answered(finding.verdict, probe.started, now, turn, len(self._servers))
                if (finding := answers.get(question))
                else inquiry.rested(self._servers[probe.target].connections, routine)
            )

    def _suspect_the_others(self) -> None:
        """Servers often go together, and an idle mount would not tell us."""
        self._inquiries |= {
            q: each.spaced(1) for q, each in self._well().items() if not each.is_out
        }

    def _forget_proofs(self, mounts: Container[Optional[Mount]], before: float) -> None:
        """Their addresses have failed, and a server that has others may have lost those too."""
        if outdated := {
            question
            for question, inquiry in self._inquiries.items()
            if question.mount in mounts and not question.is_current
            if inquiry.is_well and inquiry.asked is not None and inquiry.asked < before
        }:
            self.pursue([question for question in self._inquiries if question not in outdated])

    def _gather_ahead(self, questions: Iterable[Question], since: float) -> None:
        """A server that cannot be known again by its signs will be asked for the open files."""
        notes = map(self._identities.identity, questions)
        if not all(each and has_signs(each.instance) for each in notes):
            gather = partial(self._brand.insight.evidence, [], since)
            self._jobs.start("evidence", None, gather, lambda _: False)

    def _may_await_reset(self, mount: Optional[Mount]) -> bool:
        """Not at its first proof, unless a move was cut short. Vouching for its address could then
        only undo a stranger's reset that has come since."""
        return bool(mount and (not mount.route.is_whole or mount.device in self._met))


def _resting(inquiries: Mapping[Question, Inquiry], server: Server) -> set[Question]:
    """Others' mounts can be many. While their server is well, they take turns."""
    proven = [
        question
        for question, inquiry in inquiries.items()
        if question.is_followed and question.is_current
        if inquiry.is_well and inquiry.connection == server.connections and not inquiry.is_owed
    ]
    return {*sorted(proven, key=lambda question: inquiries[question].asked or 0)[1:]}


def _findings(probe: _Probe, outcome: "Future[_Findings]") -> _Findings:
    if error := outcome.exception():
        detail = f"it cannot be checked: {cause(error)}"
        return dict.fromkeys(probe.questions, Finding(Verdict.REFUSED, detail, is_checked=False))
    return outcome.result()
