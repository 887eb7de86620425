"""Tells the world how a running agent stands: status file, metrics and log."""

import math
import time
from concurrent import futures
from functools import partial
from pathlib import Path

from guestinit.agent.loop import Agent
from guestinit.inputs import overrides
from guestinit.runtime import jobs
from guestinit.runtime.logs import Complaints
from guestinit.runtime.store import write_atomically
from guestinit.status import documents, forwards, metrics, published
from guestinit.status.documents import Status

_WRITE_TIMEOUT = 2


class Publisher:
    def __init__(self, agent: Agent, daemon: bool) -> None:
        self.errors: dict[str, str] = {}  # the caller's own problems, by subject
        self._agent = agent
        self._daemon = daemon
        self._complaints = Complaints()
        self._complained: dict[str, str] = {}
        self._gist: object = None
        self._copied_for: object = None
        self._written = -math.inf
        self._metrics_begun = -math.inf

    def document(self) -> Status:
        agent, outages, addresses = self._agent, self._agent.outages, self._agent.floating.outcome
        volumes = [
            agent.journal.status_of(d, outages.moves[d.name], outages.stall_seconds[d.name])
            for d in agent.decisions()
        ]
        own = {**self.errors, **agent.upkeep.errors}
        problems = documents.problems(agent.config, agent.wanted, addresses, own.items())
        report, table = agent.sources.report(), agent.observed.table
        forwarded = forwards.statuses(agent.forwarder.lines(), table, agent.plan.decisions)
        status = documents.status(
            agent.brand.name, volumes, addresses.statuses, problems, report, table, forwarded
        )
        return {**status, "daemon": self._daemon}

    def is_due(self) -> bool:
        """With no news. The loop wakes often enough for readers to see that it is alive."""
        return time.monotonic() >= self._written + 2 * published.HEARTBEAT

    def publish(self, last: bool = False) -> Status:
        if self._copied_for is not self._agent.config:
            self._copied_for = self._agent.config
            overrides.keep_copy(self._agent.config)
        status, now = self.document(), time.monotonic()
        # Readers work the times out for themselves.
        gist = {**status, "metadata": {**status["metadata"], "age": None, "next_fetch": None}}
        if gist == self._gist and now < self._written + published.HEARTBEAT and not last:
            return status
        self._gist, self._written = gist, now
        self._agent.events.flush(everything=last)
        published.write(self._agent.config, self._agent.machine, status, self._daemon and not last)
        if path := self._agent.config.metrics_file:
            self._write_metrics(path, status, last)
        if self._daemon:
            self._complained = _complaints(status, self._complained)
            self._complaints.update(self._complained)
        return status

    def _write_metrics(self, path: Path, status: Status, last: bool) -> None:
        """In a job, since the file may be on a volume."""

        def note(outcome: "futures.Future[None]") -> bool:
            earlier = self.errors.pop("metrics", None)
            if error := outcome.exception():
                self.errors["metrics"] = f"cannot write {path}: {getattr(error, 'strerror', error)}"
            return self._gist is None or self.errors.get("metrics") != earlier

        write = partial(write_atomically, path, metrics.render(status).encode(), durable=False)
        if last:
            futures.wait([jobs.submit(write)], _WRITE_TIMEOUT)
        elif not self._agent.jobs.running("metrics"):
            self._metrics_begun = time.monotonic()
            self._agent.jobs.start("metrics", None, write, note)
        else:
            self._gist = None  # to be published again
            if time.monotonic() > self._metrics_begun + _WRITE_TIMEOUT:
                self.errors["metrics"] = f"cannot write {path}: its file system does not answer"


def _complaints(document: Status, before: dict[str, str]) -> dict[str, str]:
    found = {problem["subject"]: problem["message"] for problem in document["problems"]}
    found |= {name: each["error"] for name, each in document["sources"].items() if each["error"]}
    for forward in document["forwards"]:
        if forward["next"]:
            found[f"forward {forward['address']}"] = f"{forward['address']}: {forward['reason']}"
    for volume in document["volumes"]:
        # What has no next step is under way, and will be an event of its own.
        if volume["next"] and volume["state"] not in ("invalid", "paused"):
            found[volume["name"]] = f"{volume['name']}: {volume['state']}: {volume['reason']}"
        elif (
            volume["name"] in before
            and volume["state"] in ("moving", "waiting", "paused")
            and not volume["ready"]
        ):
            found[volume["name"]] = before[volume["name"]]
    return found
