"""Tells the world how a running agent stands: status file, metrics and log."""

import math
import time
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Optional

from guestinit.agent.loop import Agent
from guestinit.runtime import threads
from guestinit.runtime.logs import Complaints
from guestinit.runtime.store import write_atomically
from guestinit.status import documents, metrics, published
from guestinit.status.documents import Document

_PROMPT_WRITE, _LAST_WRITE = 0.02, 2  # seconds that we wait for the metrics file


class Publisher:
    def __init__(self, agent: Agent, daemon: bool) -> None:
        self.errors: dict[str, str] = {}  # the caller's own problems, by subject
        self._agent = agent
        self._daemon = daemon
        self._complaints = Complaints()
        self._complained: dict[str, str] = {}
        self._gist: object = None
        self._written = -math.inf
        self._writing: Optional[tuple[float, futures.Future[None]]] = None  # and since when

    def document(self) -> Document:
        agent, outages = self._agent, self._agent.outages
        own = {**self.errors, **agent.upkeep.errors}
        return documents.status(
            agent.brand.name,
            self._daemon,
            0.0,
            volumes=[
                documents.volume_status(
                    d, outages.moves[d.name], outages.stall_seconds.get(d.name, 0)
                )
                for d in agent.decisions()
            ],
            addresses=list(agent.floating.outcome.statuses),
            problems=documents.problems(agent.config, agent.wanted, agent.floating.outcome)
            + [{"subject": subject, "message": message} for subject, message in own.items()],
            **documents.sources(agent.sources.report()),
        )

    def publish(self, last: bool = False) -> Document:
        document, now = self.document(), time.monotonic()
        # Readers work the times out for themselves.
        gist = {**document, "metadata": [document["metadata"][key] for key in ("budget", "error")]}
        if gist == self._gist and now < self._written + published.HEARTBEAT and not last:
            return document
        self._gist, self._written = gist, now
        published.write(
            self._agent.config, self._agent.machine, document, self._daemon and not last
        )
        if path := self._agent.config.metrics_file:
            self._write_metrics(path, document, _LAST_WRITE if last else _PROMPT_WRITE)
        if self._daemon:
            self._complained = _complaints(document, self._complained)
            self._complaints.update(self._complained)
        return document

    def _write_metrics(self, path: Path, document: Document, timeout: float) -> None:
        """On a thread, since the file may be on a volume. One that is stuck gets no successor."""
        now, earlier = time.monotonic(), self._writing
        if earlier is None or futures.wait([earlier[1]], timeout * (now < earlier[0] + 1)).done:
            content = metrics.render(document).encode()
            self._writing = (
                now,
                threads.submit(partial(write_atomically, path, content, durable=False)),
            )
            futures.wait([self._writing[1]], timeout)
        assert self._writing
        began, write = self._writing
        if write.done():
            self.errors.pop("metrics", None)
            if error := write.exception():
                why = error.strerror if isinstance(error, OSError) else error
                self.errors["metrics"] = f"cannot write {path}: {why}"
        elif now > began + _LAST_WRITE:
            self.errors["metrics"] = f"cannot write {path}: its file system does not answer"


def _complaints(document: Document, before: dict[str, str]) -> dict[str, str]:
    found = {problem["subject"]: problem["message"] for problem in document["problems"]}
    found |= {name: each["error"] for name, each in document["sources"].items() if each["error"]}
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
