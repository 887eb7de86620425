"""`guestinit run`: the agent's loop, with signals, the control socket and systemd's watchdog."""

import gc
import logging
import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import Any, Callable

from guestinit import brands
from guestinit.agent import control, requests
from guestinit.agent.loop import Agent
from guestinit.agent.publish import Publisher
from guestinit.config import Config
from guestinit.errors import ConfigError, GuestinitError
from guestinit.runtime import child
from guestinit.runtime.locks import Lock
from guestinit.runtime.logs import cause
from guestinit.sources.gather import Caller

log = logging.getLogger(__name__)

_WATCHDOG_EVERY = 5
_MOST_FAILED_PASSES = 30  # in a row, a second apart, after which a new process may do better
_FIXED_AT_START = ("brand", "state_dir", "run_dir")


def run(load: Callable[[], Config]) -> None:
    config = load()
    if control.ask(config.run_dir, {"command": "ping"}, 5) is not None:
        raise GuestinitError("another guestinit daemon is running")
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.add(number))
    _notify("READY=1")
    lock = control.lock(config.run_dir)
    # `boot` may be at work, and what it notes must be read after it has finished.
    while not lock.hold(0.2):
        if signals - {signal.SIGHUP}:
            return
        _notify("WATCHDOG=1")
    daemon = Daemon(load, config, lock, signals)
    gc.freeze()  # so that collecting is cheap
    daemon.serve()


class Daemon:
    def __init__(
        self, load: Callable[[], Config], config: Config, lock: Lock, signals: set[int]
    ) -> None:
        self._load = load
        self._lock = lock
        self._signals = signals
        self._agent = Agent(config, brands.load(config), Caller.DAEMON)
        self._publisher = Publisher(self._agent, daemon=True)
        self._listener = control.Listener(config.run_dir)
        self._requests: dict[socket.socket, requests.Request] = {}
        self._watchdog_due = 0.0

    def serve(self) -> None:
        signal.set_wakeup_fd(self._agent.waker.writer.fileno(), warn_on_full_buffer=False)
        failures = 0
        while not self._signals - {signal.SIGHUP} and failures < _MOST_FAILED_PASSES:
            try:
                self._turn()
                self._rest()
                if self._agent.is_current():  # a pass that only began to look proves nothing
                    self._report_success()
                    failures = 0
            except Exception as error:  # the mounts need a daemon more than it needs to be right
                failures += 1
                self._report_failure(error)
                time.sleep(1)
        for pending in self._requests.values():
            pending.end()
        child.kill_all()
        self._agent.let_go()
        self._publisher.publish(last=True)
        with suppress(GuestinitError):
            for leftover in self._agent.brand.leftovers():
                log.warning("%s", leftover)
        if failures >= _MOST_FAILED_PASSES:
            raise GuestinitError(f"{failures} passes in a row have failed, so the daemon ends")

    def _report_success(self) -> None:
        if self._publisher.errors.pop("guestinit", None):
            self._publisher.publish()
        if time.monotonic() >= self._watchdog_due:
            self._watchdog_due = time.monotonic() + _WATCHDOG_EVERY
            _notify("WATCHDOG=1")

    def _report_failure(self, error: Exception) -> None:
        if self._publisher.errors.get("guestinit") != cause(error):
            log.error("a pass failed", exc_info=error)
        self._publisher.errors["guestinit"] = cause(error)
        for client in list(self._requests):
            self._end(client, GuestinitError(f"a pass failed: {cause(error)}"))
        with suppress(Exception):  # which may be what failed
            self._publisher.publish()
        self._agent.look_again()

    def _turn(self) -> None:
        agent = self._agent
        if signal.SIGHUP in self._signals:
            self._signals.discard(signal.SIGHUP)
            self._reload()
        if not self._lock.hold(0.5):  # our lock file was deleted, and a command got in first
            return
        self._listen()
        while accepted := self._listener.accept():
            self._receive(*accepted)
        self._end_abandoned()
        if (has_planned := agent.step()) or (agent.is_current() and self._publisher.is_due()):
            self._publisher.publish()
        if has_planned and not agent.outages.trouble:
            gc.collect()  # nothing else empties Python's lists of spare tuples, megabytes of them
        for client, pending in list(self._requests.items()):
            try:
                if pending.is_over():
                    self._end(client, (pending.answer or self._publisher.publish)())
            except GuestinitError as error:
                self._end(client, error)

    def _end(self, client: socket.socket, answer: object) -> None:
        self._requests.pop(client).end()
        control.reply(client, answer)

    def _end_abandoned(self) -> None:
        """A command sends nothing after its request, so its socket is readable once it has gone."""
        for client in list(self._requests):
            poller = select.poll()
            poller.register(client, select.POLLIN)
            if poller.poll(0):
                self._end(client, GuestinitError("the request was withdrawn"))

    def _rest(self) -> None:
        if not self._signals and self._lock.hold():
            deadlines = (pending.deadline for pending in self._requests.values())
            readers = [*self._listener.descriptors(), *(each.fileno() for each in self._requests)]
            self._agent.wait(min(deadlines, default=float("inf")), readers)

    def _listen(self) -> None:
        try:
            self._listener.open()
            self._publisher.errors.pop("control socket", None)
        except OSError as error:
            self._publisher.errors["control socket"] = f"commands cannot reach the daemon: {error}"

    def _receive(self, client: socket.socket, request: dict[str, Any]) -> None:
        if request.get("command") == "quit":
            self._signals.add(signal.SIGTERM)
        if request.get("command") in ("ping", "quit"):
            return control.reply(client, {})
        self._reload(announce=False)
        try:
            self._requests[client] = requests.begin(self._agent, request)
        except (LookupError, TypeError, ValueError):
            control.reply(client, ConfigError("the daemon does not understand this request"))
        except GuestinitError as error:
            control.reply(client, error)

    def _reload(self, announce: bool = True) -> None:
        old, errors = self._agent.config, self._publisher.errors
        self._agent.look_again()
        try:
            config = self._load()
            if fixed := [n for n in _FIXED_AT_START if getattr(config, n) != getattr(old, n)]:
                raise ConfigError(f"a change of {fixed[0]} needs a restart")
        except GuestinitError as error:
            errors["configuration"] = f"{error}; the old configuration stays in force"
            return
        errors.pop("configuration", None)
        if config.overrides_error:  # what we last read of them stands
            config = config._replace(pins=old.pins, paused=old.paused)
        if config != old:
            self._agent.reconfigure(config)
        if announce:
            log.info("configuration reloaded")


def _notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(1)
            manager.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
