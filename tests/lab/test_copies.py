"""A server that honours the mount's handles, and lacks some of its data, is never written to."""

import re
import time
import uuid

import pytest

from tests.lab.scenario import BOOT_DROP_IN, BRIEF_BOOT
from tests.lab.servers import LEASE
from tests.lab.versions import REAL_LEASE, Versions
from tests.lab.zone import entry

slow = pytest.mark.slow
ELSEWHERE, IN_ITS_PLACE = "elsewhere", "in-its-place"
STATES = {ELSEWHERE: "blocked", IN_ITS_PLACE: "stale"}
KERNEL_RETRIES = 7  # seconds, in which it tries to connect again and a reset is forgotten
FURNITURE = "mkdir -p a/b/c; for name in one two three a/b/c/old; do echo image >$name; done"
HOLDER = """
import os, sys, time
os.chdir(sys.argv[1])
files = [os.open(f"many/{number}", os.O_WRONLY) for number in range(300)]
print("open", flush=True)
while not os.path.exists("/tmp/go"):
    time.sleep(0.2)
late = os.open("a/b/c/late", os.O_WRONLY | os.O_CREAT | os.O_SYNC)
os.write(late, b"synced")
print("synced", flush=True)
time.sleep(600)
"""
CONTAINER = """
exec unshare --mount --propagation slave sh -ec '
    mount --mkdir -t nfs -o {options} {source} /srv/hidden; echo up; exec sleep infinity'
"""


class Copies(Versions):
    def __init__(self, lab, flavour=None, lease=REAL_LEASE, **options):
        super().__init__(lab, flavour, lease, **options)
        self.homes = [volume.server.address for volume in self.volumes]
        self.fingerprints = []

    def snapshots(self):
        return self.each(lambda volume: volume.export.snapshot())

    def serve(self, snapshots):
        return self.watch(self.each(lambda _, s, copy: s.serve(copy), self.servers(), snapshots))

    def watch(self, copies):
        self.fingerprints += self.each(lambda _, copy: (copy, copy.fingerprint()), copies)
        return copies

    def leave(self):
        self.each(lambda volume: volume.server.remove_address())

    def leave_after_snapshots(self, age):
        """Returns the copies, each made `age` seconds before its server fell silent."""

        def leave(volume):
            snapshot = volume.export.snapshot(then=f"sleep {age}; ip link set eth0 down")
            volume.server.remove_address()
            volume.server.run("ip link set eth0 up")
            return snapshot

        return self.serve(self.each(leave))

    def offer(self, copies, where):
        if where == IN_ITS_PLACE:
            self.each(lambda _, copy, home: copy.server.move(home), copies, self.homes)
        self.point_at(copies)

    def assert_refused(self, copies, where, as_older=True):
        self.offer(copies, where)
        for volume, copy in zip(self.volumes, copies):
            status = refusal(self.lab, volume.name, STATES[where], copy, self.assert_untouched)
            if as_older:
                assert_says_older(status)
        if where == IN_ITS_PLACE:
            time.sleep(KERNEL_RETRIES)
        self.assert_untouched()

    def assert_untouched(self):
        for copy, before in self.fingerprints:
            assert copy.fingerprint() == before, f"the copy at {copy.server.address} was written to"

    def come_back(self, where):
        """To their own addresses if the copies had those, and otherwise to new ones."""
        self.assert_untouched()
        if where == IN_ITS_PLACE:
            for copy, _ in self.fingerprints:
                copy.server.move()
        self.each(
            lambda v, home: v.server.move(home if where == IN_ITS_PLACE else None), self.homes
        )
        self.point_at(self.volumes)
        self.arrive_at(self.volumes)
        self.assert_untouched()

    def assert_next_file_lands_at_home(self, where):
        """It is made while the copy is on offer."""
        makers = [self.lab.spawn(f"echo next >{v.mountpoint}/next") for v in self.volumes]
        time.sleep(2)
        self.come_back(where)
        for volume, maker in zip(self.volumes, makers):
            maker.wait()
            assert (maker.output(), volume.export.read("next")) == ("", "next\n"), volume.name


def refusal(lab, name, state, copy, meanwhile=lambda: None):
    """The volume's status, once it has turned this copy down."""
    address, status = copy.server.address, {}

    def is_refused():
        status.update(next(v for v in lab.daemon.published()["volumes"] if v["name"] == name))
        if state == "stale":
            return status["state"] == state
        assert status["address"] != address, f"{name} went to the copy: {status}"
        return status["state"] == state and address in status["reason"]

    try:
        lab.wait_until(is_refused, lambda: f"a refusal of {address}: {status}", 45, every=0.3)
    except TimeoutError:
        meanwhile()
        raise
    assert lab.daemon.published()["health"] != "ok"
    return status


def hold_unstable_pages(lab):
    """Another mount's. The kernel has one count of them for the whole guest."""
    export = lab.server().export()
    lab.mount(export.source, "/srv/stuck", "vers=3")
    lab.spawn("""
        exec 3>/srv/stuck/file; touch /tmp/is-open
        until [ -e /tmp/is-gone ]; do sleep 0.2; done
        exec dd if=/dev/zero bs=1M count=4 conv=fsync >&3
    """)
    lab.wait_until(lambda: lab.exists("/tmp/is-open"))
    export.server.black_hole()
    lab.write("/tmp/is-gone", "")
    lab.wait_until(lambda: re.search(r"nr_writeback \d{3}", lab.read("/proc/vmstat")))


def assert_says_older(status):
    assert "older copy" in status["reason"], status
    assert re.search(r"\d ?(ms|s|min|h|byte)", status["reason"]), f"how far behind? {status}"
    assert "remount" in status["next"] and "--force --yes" in status["next"], status


@pytest.mark.parametrize(
    "kind", [pytest.param("append", marks=pytest.mark.core), "overwrite", "sqlite"]
)
def test_snapshots_from_15_and_2_seconds_before_under_a_writer(lab, kind):
    copies = Copies(lab)
    copies.start_writers(kind, lock=True)
    began, snapshots = time.monotonic(), copies.snapshots()
    older = copies.serve(snapshots)
    time.sleep(max(0, began + 13 - time.monotonic()))
    newer = copies.leave_after_snapshots(2)

    copies.assert_refused(older, ELSEWHERE)
    copies.assert_refused(newer, ELSEWHERE)
    if kind == "append":
        assert copies.check(newer) == [(3, "older-copy", "older-copy")] * 3
    copies.assert_refused(older, IN_ITS_PLACE)
    copies.come_back(IN_ITS_PLACE)
    copies.verify()


@pytest.mark.parametrize(
    "kind", ["overwrite", pytest.param("append", marks=slow), pytest.param("sqlite", marks=slow)]
)
def test_a_snapshot_from_2_seconds_before_takes_the_mounts_own_address(lab, kind):
    """It is there at once, and so resets the connection before any silence is noticed."""
    hold_unstable_pages(lab)
    copies = Copies(lab)
    copies.start_writers(kind, lock=True)
    heirs = copies.servers()

    def take_over(volume, heir, home):
        began, copy = time.monotonic(), heir.serve(volume.export.snapshot())
        copies.fingerprints.append((copy, copy.fingerprint()))
        time.sleep(max(1, began + 2.5 - time.monotonic()))
        volume.server.remove_address()
        heir.move(home)
        return copy

    copies.assert_refused(copies.each(take_over, heirs, copies.homes), IN_ITS_PLACE)
    copies.come_back(IN_ITS_PLACE)
    copies.verify()


def test_a_snapshot_from_after_the_last_receipt_that_a_starved_daemon_took(lab):
    copies = Copies(lab)
    copies.start_writers("overwrite")
    time.sleep(2)
    lab.run(f"kill -STOP {(pid := lab.daemon.pid())}")
    time.sleep(1)
    late = copies.leave_after_snapshots(2)
    lab.run(f"kill -CONT {pid}")

    copies.assert_refused(late, ELSEWHERE, as_older=False)
    assert all("older copy" in copies.status(volume)["reason"] for volume in copies.volumes)
    copies.come_back(ELSEWHERE)
    copies.verify_writers()


@slow
@pytest.mark.timeout(1200)
def test_a_snapshot_from_10_minutes_before_under_each_kind_of_writer(lab):
    copies = Copies(lab, versions=())
    kinds = ["append", "overwrite", "sqlite"] * 3
    for kind, version in zip(kinds, sorted(["3", "4.0", "4.2"] * 3)):
        server = lab.server()
        server.set_up(REAL_LEASE * 2)
        copies.add(f"{kind}{version}", f"vers={version}", server.export(), named=True)
        copies.homes.append(server.address)
    copies.start(writers=False)
    for kind, volume in zip(kinds, copies.volumes):
        volume.writer = lab.writer(volume.mountpoint, kind=kind, pause=1)
    old = copies.serve(copies.snapshots())
    time.sleep(600)

    copies.leave()
    copies.assert_refused(old, ELSEWHERE)
    copies.assert_refused(old, IN_ITS_PLACE)
    copies.come_back(IN_ITS_PLACE)
    copies.verify()


def test_a_server_that_restarts_from_a_snapshot_and_then_from_its_own_disk(lab):
    copies = Copies(lab)
    copies.start_writers()

    def restart_from(volume, disk):
        volume.server.stop()
        taken_out = volume.export.swap_disk(disk)
        fingerprint = volume.export.fingerprint()
        volume.server.start()
        return taken_out, fingerprint

    snapshots = copies.snapshots()
    time.sleep(2)
    disks, fingerprints = zip(*copies.each(restart_from, snapshots))
    exports = [volume.export for volume in copies.volumes]
    copies.fingerprints = list(zip(exports, fingerprints))
    copies.assert_refused(exports, IN_ITS_PLACE)

    copies.each(restart_from, disks)
    copies.arrive_at(copies.volumes)
    copies.verify_writers()


def test_a_planned_move_to_a_snapshot_is_not_made(lab):
    copies = Copies(lab)
    copies.start_writers("overwrite")
    old = copies.serve(copies.snapshots())
    time.sleep(1)

    copies.point_at(old)
    lab.daemon.refresh()
    copies.assert_refused(old, ELSEWHERE)
    copies.each(lambda volume: volume.writer.wait_for_progress())
    copies.verify_writers()


@pytest.mark.parametrize(
    ("path", "where"),
    [
        ("new", IN_ITS_PLACE),
        ("a/b/c/new", ELSEWHERE),
        ("a/b/c/old", ELSEWHERE),
        pytest.param("new", ELSEWHERE, marks=slow),
        pytest.param("a/b/c/new", IN_ITS_PLACE, marks=slow),
        pytest.param("a/b/c/old", IN_ITS_PLACE, marks=slow),
    ],
)
def test_a_snapshot_that_lacks_what_was_written_and_closed_on_a_mount_now_idle(lab, path, where):
    copies = Copies(lab)
    copies.on_each_disk(FURNITURE)
    copies.start(writers=False)
    old = copies.serve(copies.snapshots())
    copies.in_each_mount(f"echo later 1<>{path}")
    time.sleep(3)

    copies.leave()
    copies.assert_refused(old, where)
    copies.assert_next_file_lands_at_home(where)


@pytest.mark.parametrize("where", [ELSEWHERE, IN_ITS_PLACE])
def test_a_twin_from_one_image(lab, where):
    """It has the same host name and file system UUID, and has been in use."""
    copies = Copies(lab, fsid=uuid.uuid4())
    copies.on_each_disk(FURNITURE)

    def make_twin(volume, server):
        for twin in (volume.server, server):
            twin.set_up(REAL_LEASE, f"image-{volume.name}")
        twin = server.serve(volume.export.snapshot())
        twin.write("theirs", "")
        return twin

    twins = copies.watch(copies.each(make_twin, copies.servers()))
    copies.start(writers=False)
    copies.in_each_mount("echo ours >ours")
    time.sleep(2)  # as for the youngest snapshot

    copies.leave()
    copies.assert_refused(twins, where, as_older=False)
    copies.assert_next_file_lands_at_home(where)


@pytest.mark.parametrize("where", [ELSEWHERE, IN_ITS_PLACE])
def test_another_server_whose_handles_are_hashes_of_the_same_paths(lab, where):
    """Its files are the longer and the newer, so that it lacks nothing by those measures."""
    copies = Copies(lab, "rclone", versions=["3"])
    (volume,), other = copies.volumes, lab.server("rclone").export()
    copies.start_writers()

    copies.leave()
    for name in volume.export.listdir():
        other.write(name, "somebody else's\n" * 20000)
    copies.assert_refused(copies.watch([other]), where, as_older=False)
    ((code, cause, _),) = copies.check([other])
    assert (code, cause in ("another-volume", "unproven")) == (3, True), cause
    copies.come_back(where)
    copies.verify_writers()


@pytest.mark.parametrize(
    ("flavour", "versions"), [("ganesha", ["3", "4.0", "4.2"]), ("sdc-nfs", ["3"])]
)
def test_a_snapshot_on_other_servers_than_linuxs(lab, flavour, versions):
    copies = Copies(lab, flavour, versions=versions)
    copies.start_writers("overwrite")
    copies.assert_refused(copies.leave_after_snapshots(2), ELSEWHERE)
    copies.come_back(ELSEWHERE)
    copies.verify_writers()


@slow
@pytest.mark.parametrize("kind", ["append", "overwrite"])
def test_a_snapshot_from_before_the_clock_was_set_back_has_the_later_times(lab, kind):
    copies = Copies(lab)
    copies.start_writers(kind)
    old = copies.serve(copies.snapshots())
    lab.call("set_clock", time.time() - 3600)
    time.sleep(3)

    copies.leave()
    copies.assert_refused(old, ELSEWHERE, as_older=False)
    copies.come_back(ELSEWHERE)
    copies.verify_writers()


def test_only_the_last_of_301_files_that_are_open_for_writing_is_missing(lab):
    copies = Copies(lab)
    copies.on_each_disk(f"{FURNITURE}; mkdir many; cd many; touch $(seq 0 299)")
    copies.start(writers=False)
    holders = [lab.spawn(["exec", "python3", "-SIc", HOLDER, v.mountpoint]) for v in copies.volumes]
    lab.wait_until(lambda: all(holder.output() == "open\n" for holder in holders), timeout=120)
    old = copies.serve(copies.snapshots())
    lab.write("/tmp/go", "")
    lab.wait_until(lambda: all("synced" in holder.output() for holder in holders))

    copies.leave()
    copies.assert_refused(old, ELSEWHERE)
    copies.come_back(ELSEWHERE)


def test_a_mount_in_another_namespace_would_go_along_to_another_volume(lab):
    """The candidate is a second node for the volume, and has another disk at the other path."""
    copies = Copies(lab, lease=LEASE)  # which a 4.0 writer waits out as it closes a delegated file
    hidden = copies.each(lambda volume: volume.server.export("/exports/hidden"))
    nodes = copies.second_nodes()
    copies.start(writers=False)
    for volume in copies.volumes:  # or it would rightly be remounted there by itself
        lab.spawn(f"cd {volume.mountpoint}; exec sleep infinity")

    def contain(volume, export, node):
        container = lab.spawn(CONTAINER.format(options=volume.options, source=export.source))
        lab.wait_until(lambda: container.output() == "up\n", container.output)
        inside = f"nsenter -m -t {container.pid}"
        volume.writer = lab.writer("/srv/hidden", lock=False, pause=0.2, under=inside)
        return node.server.export(export.path, export.fsid)

    others = copies.watch(copies.each(contain, hidden, nodes))
    copies.leave()
    copies.assert_refused(others, ELSEWHERE, as_older=False)
    copies.come_back(ELSEWHERE)
    copies.verify_writers(hidden)


def test_a_snapshot_of_the_volume_while_it_was_empty(lab):
    """It shares no file with the volume, so it may as well be called another one."""
    copies = Copies(lab)
    copies.start(writers=False)
    old = copies.serve(copies.snapshots())
    copies.in_each_mount("echo later >lost")
    lab.daemon.refresh()
    time.sleep(2)
    copies.leave()
    copies.assert_refused(old, ELSEWHERE, as_older=False)
    copies.assert_next_file_lands_at_home(ELSEWHERE)


def test_remount_accepts_an_older_copy_only_with_yes(lab):
    copies = Copies(lab)
    copies.on_each_disk("echo image >old")
    copies.start(writers=False)
    old = copies.serve(copies.snapshots())
    copies.in_each_mount("echo later >lost")
    time.sleep(2)
    copies.leave()
    copies.assert_refused(old, ELSEWHERE)

    unasked = copies.each(lambda volume: lab.guestinit("remount", volume.name))
    assert [result.returncode for result in unasked] == [3] * 3, unasked
    copies.assert_refused(old, ELSEWHERE)

    copies.each(lambda v: lab.guestinit("remount", v.name, "--force", "--yes", check=True))
    copies.arrive_at(old)
    copies.in_each_mount("echo next >next")
    assert [copy.listdir() for copy in old] == [["next", "old"]] * 3
    assert lab.daemon.refresh()["health"] == "ok"


@pytest.mark.parametrize(
    ("how", "where"),
    [
        ("fresh start", ELSEWHERE),
        ("fresh start", IN_ITS_PLACE),
        pytest.param("reboot", ELSEWHERE, marks=[slow, pytest.mark.reboots]),
        pytest.param("crash", IN_ITS_PLACE, marks=[slow, pytest.mark.reboots]),
    ],
)
def test_a_snapshot_is_not_mounted_at_boot(lab, how, where):
    copies = Copies(lab)
    lab.write(BOOT_DROP_IN, BRIEF_BOOT)
    copies.start_writers()
    old = copies.serve(copies.snapshots())
    time.sleep(2)
    copies.verify_writers()
    if how == "crash":
        time.sleep(15)
    else:
        lab.guestinit("shutdown", check=True)
        assert not lab.mounts()

    copies.leave()
    copies.offer(old, where)
    if how == "fresh start":
        lab.daemon.stop()
        lab.run("rm -rf /run/guestinit")
        lab.daemon.start()
    else:
        lab.reboot(hard=how == "crash")

    for volume in copies.volumes:

        def is_refused(volume=volume):
            assert not lab.mounts()
            return "older copy" in (copies.status(volume).get("reason") or "")

        lab.wait_until(is_refused, lambda volume=volume: copies.status(volume), every=0.3)
        assert_says_older(copies.status(volume))
    copies.come_back(where)


@pytest.mark.parametrize("brand", ["lx", pytest.param("smartos", marks=slow)])
def test_a_zone_does_not_take_a_snapshot_for_its_volume(lab, zone, brand):
    exports = {where: lab.server().export() for where in STATES}
    for export in exports.values():
        export.write("old", "image")
    zone.provision(*(entry(where, export) for where, export in exports.items()))
    lab.daemon.start()
    for where in exports:
        lab.wait_for(where, ready=True)

    def point(places):
        zone.publish(*({"name": name, "nfsvolume": e.source} for name, e in places.items()))
        lab.daemon.refresh()

    copies = {where: lab.server().serve(export.snapshot()) for where, export in exports.items()}
    # illumos's client gets the folder's attributes with the create. Linux's 4.0 has to be asked.
    lab.run("".join(f"echo ours >/mnt/{where}/new; stat /mnt/{where}\n" for where in exports))
    time.sleep(3)
    home = exports[IN_ITS_PLACE].server.address
    for export in exports.values():
        export.server.remove_address()
    copies[IN_ITS_PLACE].server.move(home)
    point(copies)
    for where, copy in copies.items():
        assert_says_older(refusal(lab, where, STATES[where], copy))

    copies[IN_ITS_PLACE].server.move()
    exports[IN_ITS_PLACE].server.move(home), exports[ELSEWHERE].server.move()
    point(exports)
    for where, export in exports.items():
        lab.wait_for(where, address=export.server.address)
        assert (lab.read(f"/mnt/{where}/new"), copies[where].listdir()) == ("ours\n", ["old"])
