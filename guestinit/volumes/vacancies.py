"""Watches who answers at the addresses that mounts have left."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from guestinit.brands.base import Brand
from guestinit.model import Question, Vacancy, Verdict
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.server import Server
from guestinit.plan.vacated import Occupant, admitted
from guestinit.runtime.backoff import next_beat
from guestinit.runtime.jobs import Jobs
from guestinit.volumes.claims import Claims
from guestinit.volumes.identities import Identities
from guestinit.volumes.prober import IDLE_PROBE

_WHILE_OPEN = 2  # seconds between looks, while the answer lets mounts through
_TIMEOUT = 0.7


class Vacancies:
    """Apart from the prober, since no command and no move should wait for a dead address."""

    def __init__(self, brand: Brand, identities: Identities, claims: Claims, jobs: Jobs) -> None:
        self._brand = brand
        self._identities = identities
        self._claims = claims
        self._jobs = jobs
        self._due: dict[Vacancy, float] = {}
        self._occupants: dict[str, Occupant] = {}

    def reoccupied(self) -> frozenset[str]:
        return frozenset(at for at, who in self._occupants.items() if who is Occupant.OTHER)

    def next_due(self) -> float:
        busy = self._jobs.running("vacancy")
        return min((at for v, at in self._due.items() if v.address not in busy), default=math.inf)

    def watch(self, vacancies: Sequence[Vacancy], questions: Sequence[Question]) -> None:
        """Puts to each address a question that a moved mount's own server is being asked."""
        own = {q.mount: q for q in questions if q.is_current} if vacancies else {}
        asked = {v: own[mount] for v in vacancies for mount in v.mounts[::-1] if mount in own}
        self._due = {vacancy: self._due.get(vacancy, 0) for vacancy in asked}
        addresses = {vacancy.address for vacancy in asked}
        self._occupants = {at: who for at, who in self._occupants.items() if at in addresses}
        for vacancy, question in asked.items():
            if self._due[vacancy] <= time.monotonic():
                look = partial(self._look, vacancy, question, frozenset(self._claims.by_path))
                self._jobs.start("vacancy", vacancy.address, look, partial(self._note, vacancy))

    def _look(
        self, vacancy: Vacancy, question: Question, ours: frozenset[str]
    ) -> tuple[Occupant, bool]:
        """And whether any mount is let through."""
        known = Knowledge(self._identities.identity(question))
        with closing(Server(vacancy.address, question.port)) as server:
            finding = server.answer(question._replace(address=vacancy.address), known, _TIMEOUT)
        occupant = Occupant.SAME if finding.is_same_server else Occupant.OTHER
        if finding.verdict is Verdict.SILENT and not server.connections:
            occupant = Occupant.NOBODY
        sources = admitted(vacancy, occupant, ours)
        if self._brand.gate:
            self._brand.gate.admit(vacancy, sources)
        return occupant, bool(sources)

    def _note(self, vacancy: Vacancy, outcome: "Future[tuple[Occupant, bool]]") -> bool:
        before = self.reoccupied()
        occupant, is_open = (Occupant.NOBODY, False) if outcome.exception() else outcome.result()
        self._occupants[vacancy.address] = occupant
        period = _WHILE_OPEN if is_open else IDLE_PROBE
        self._due[vacancy] = next_beat(time.monotonic(), period)
        return self.reoccupied() != before
