"""Starts inside/writer.py on a mount, and checks its work on the server's disk."""

import signal

from tests.lab.inside.writer import UNSYNCED, record
from tests.lab.waiting import LabError, wait_until

PROGRAM = "/opt/lab/tests/lab/inside/writer.py"
EVENTS = ("synced", "lock", "closed")


class Writer:
    """Times are on the guest's monotonic clock: see `lab.now()`."""

    def __init__(self, guest, mountpoint, name="records", pause=0.05, lock=True, under=""):
        self.guest = guest
        self.name = name
        arguments = [f"{mountpoint}/{name}", pause, "lock" if lock else "nolock"]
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
        records = b"".join(map(record, range(count)))
        for name, written in [(self.name, records), (f"{self.name}.unsynced", UNSYNCED)]:
            found = export.read_bytes(name) or b""
            if found != written:
                sizes = f"{len(written)} bytes written, {len(found)} found"
                raise AssertionError(f"{name} differs on the server: {sizes}")
        return count

    def _lines(self):
        self._log += self.guest.read_bytes(self.process.log, len(self._log))
        return self._log.decode().split("\n")[:-1]
