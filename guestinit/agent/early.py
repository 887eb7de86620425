"""Sets the forwards up before init makes any mount. It reads no metadata, and mounts nothing."""

import select
import time

from guestinit import brands
from guestinit.agent import control
from guestinit.config import Config
from guestinit.plan.forward import Line
from guestinit.runtime import child
from guestinit.runtime.jobs import Jobs, Waker
from guestinit.sources.budget import Purpose
from guestinit.sources.dns.feed import DnsFeed
from guestinit.status import forwards
from guestinit.status.documents import ForwardStatus
from guestinit.status.events import Events
from guestinit.volumes.forwarder import Forwarder

_POLL = 0.25  # seconds


def forward(config: Config, timeout: float) -> list[ForwardStatus]:
    """Nothing, if another guestinit is at work: that one keeps them."""
    wanted, deadline = config.follow.forward, time.monotonic() + timeout
    if not (lock := control.lock(config.run_dir)).hold():
        return []
    brand, waker = brands.load(config), Waker()
    machine, jobs = brand.machine(), Jobs(waker.wake)
    forwarder = Forwarder(brand, jobs, Events(config.state_dir, machine.identity).add)
    names = DnsFeed(config, machine, jobs)
    names.want(dict.fromkeys(wanted.values()), False, Purpose.BOOT)
    try:
        while True:
            jobs.collect()
            names.poll()
            lines = [Line(at, name, names.candidates(name)) for at, name in wanted.items()]
            forwarder.follow(lines, table := brand.survey())
            forwarder.keep()
            if not (forwarder.is_awaited() or names.running) or time.monotonic() >= deadline:
                return forwards.statuses(forwarder.lines(), table, ())
            select.select([waker.reader], [], [], _POLL)
            waker.drain()
    finally:
        child.kill_all()
        lock.release()
