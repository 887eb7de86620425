"""Starts inside/writer.py on a mount, and checks its work on the server's disk."""

import signal
import sqlite3
import tempfile
from contextlib import closing

from tests.lab.inside.writer import BURST, UNSYNCED, record
from tests.lab.waiting import LabError, wait_until

PROGRAM = "/opt/lab/tests/lab/inside/writer.py"
EVENTS = ("synced", "lock", "closed")


def expected(kind, count):
    numbers = range(count)[-1:] if kind == "overwrite" else range(count)
    return b"".join(record(number) * (BURST if kind == "stream" else 1) for number in numbers)


def records_in(database):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(database)
        with closing(sqlite3.connect(file.name)) as connection:
            assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
            rows = connection.execute("select body from records order by number")
            return b"".join(body for (body,) in rows)


class Writer:
    """Its `kind` is append, overwrite, stream or sqlite.

    Times are on the guest's monotonic clock: see `lab.now()`.
    """

    def __init__(
        self, guest, mountpoint, name="records", pause=0.05, lock=True, under="", kind="append"
    ):
        self.guest = guest
        self.name = name
        self.kind = kind
        arguments = [f"{mountpoint}/{name}", pause, "lock" if lock else "nolock", kind]
        self.process = guest.spawn(["exec", *under.split(), "python3", "-SI", PROGRAM, *arguments])
        self.pid = self.process.pid
        self._log = b""
        wait_until(self.syncs, lambda: f"the writer to start: {self.process.output()}")

    def syncs(self):
        """When each fsync completed."""
        return [float(line.split()[1]) for line in self._lines() if line.startswith("synced ")]

    def errors(self):
        return [line for line in self._lines() if line.partition(" ")[0] not in EVENTS]

    def lock_events(self):
        return [line.split()[2] for line in self._lines() if line.startswith("lock ")]

    def toggle_lock(self):
        """Releases its lock, or waits to take it again."""
        before = self.lock_events()
        self.process.signal(signal.SIGUSR1)
        wait_until(lambda: self.lock_events() != before, "the writer's lock")

    def longest_gap(self, since=0):
        """The longest time between two completed fsyncs, of which the later is after `since`."""
        times = self.syncs()
        return max(late - early for early, late in zip(times, times[1:]) if late > since)

    def wait_for_progress(self, after=None, timeout=60, every=0.1):
        """Returns when the first fsync after `after` (default: now) completed.

        It waits for a second one too, since the first may have been answered beforehand.
        """
        after = self.guest.now() if after is None else after

        def progress():
            later = [time for time in self.syncs() if time > after]
            if len(later) < 2 and not self.process.running():
                raise LabError(f"the writer ended: {self.errors()}")
            return later[1:] and later[0]

        def what():
            return f"the writer; errors: {self.errors()[:3]}"

        return wait_until(progress, what, timeout, every)

    def ask_to_stop(self):
        self.process.signal(signal.SIGTERM)

    def stop(self, timeout=60):
        """Lets it close its files, which flushes the unsynced bytes and frees the lock."""
        self.ask_to_stop()
        self.process.wait(timeout)

    def verify(self, export):
        """Stops it. It must have seen no error, and the server's disk must have every byte."""
        self.stop()
        assert not self.errors(), f"the writer saw errors: {self.errors()[:5]}"
        assert self._lines()[-1].startswith("closed "), "the writer did not close its files"
        count = len(self.syncs())
        unsynced = f"{self.name}.unsynced"
        for name, written, found in [
            (self.name, expected(self.kind, count), self.records_on(export)),
            (unsynced, UNSYNCED, export.read_bytes(unsynced) or b""),
        ]:
            if found != written:
                sizes = f"{len(written)} bytes written, {len(found)} found"
                starts = f"they start with {written[:10]} and {found[:10]}"
                raise AssertionError(f"{name} differs on the server: {sizes}; {starts}")
        return count

    def records_on(self, export):
        if self.kind == "sqlite":
            return records_in(export.read_bytes(f"{self.name}.db"))
        return export.read_bytes(self.name) or b""

    def _lines(self):
        self._log += self.guest.read_bytes(self.process.log, len(self._log))
        return self._log.decode().split("\n")[:-1]
