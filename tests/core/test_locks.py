"""What is read and decided about locks. The kernel's own part is in the lab."""

import fcntl
import os
from pathlib import Path

import pytest

from guestinit.linux import kmsg, locktable
from guestinit.linux.locktable import Lock, LockTable
from guestinit.linux.lostlocks import Calls, is_lost, read_calls
from guestinit.model import Mount, MountTable
from guestinit.nfs import translation
from guestinit.nfs.lockstate import Change, Run, compare
from guestinit.plan import Decision
from guestinit.plan.data import Locks
from guestinit.plan.locks import in_the_way
from guestinit.sources.gather import MetadataReport
from guestinit.status import documents, metrics
from tests.cli.schemas import validate

LOCKS = """\
1: POSIX  ADVISORY  WRITE 283 00:2f:12 1073741824 1073742335
2: FLOCK  ADVISORY  READ 332 00:2f:13 0 EOF
2: -> FLOCK  ADVISORY  WRITE 340 00:2f:13 0 EOF
3: OFDLCK ADVISORY  READ -1 00:30:13 5 EOF
4: DELEG  ACTIVE    READ 90 07:00:13 0 EOF
"""
MOUNTSTATS = """\
device 192.0.2.1:/a mounted on /mnt/old with fstype nfs statvers=1.1
\t       WRITE: 9 9 0 100 100 0 4 4 0
device 192.0.2.1:/b mounted on /mnt/a\\040b with fstype nfs4 statvers=1.1
\t OPEN_NOATTR: 5 5 0 100 100 0 4 4 2
\t SETCLIENTID: 0 0 0 0 0 0 0 0 0
\t        LOCK: 7 7 0 100 100 0 4 4 3
\t EXCHANGE_ID: 3 3 0 100 100 0 4 4 0
\tTEST_STATEID: 1 1 0 100 100 0 4 4 0
"""


def test_a_waiter_and_a_delegation_are_not_locks():
    assert locktable.parse(LOCKS) == {
        Lock("0:47", 12, "POSIX", 283, 1073741824, False),
        Lock("0:47", 13, "FLOCK", 332, 0, True),
        Lock("0:48", 13, "OFDLCK", -1, 5, True),
    }


def test_a_lock_is_named_by_holder_and_file_and_one_on_a_folder_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(locktable.libc, "file_handle", lambda _: bytes(14))  # as if it were NFS
    folder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with open(tmp_path / "file", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        (lock,) = locktable.parse(Path(f"/proc/self/fdinfo/{file.fileno()}").read_text())
        table = LockTable(Path("/proc"))
        found = table.look([Mount("/mnt", "/a", "192.0.2.1", lock.device)])
    os.close(folder)

    assert {each for each in found if each.pid == os.getpid()} >= {lock}
    assert tmp_path.stat().st_ino not in {each.inode for each in found}
    assert table.whose([lock]).endswith(f"({os.getpid()}) on {tmp_path}/file")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"4,812,219050965,-;NFS: nas.test: lost 2 locks", (812, 219.050965, "nas.test", 0)),
        (b"4,9,1,-;NFS: 2001:db8::1: lost 1 locks", (9, 1e-6, "2001:db8::1", 0)),
        (b"4,9,1,-;NFS: __nfs4_reclaim_open_state: Lock reclaim failed!", (9, 1e-6, "", 0)),
        (
            b"4,9,1,-;lockd: failed to reclaim lock for pid 77 (errno 0, status 4)",
            (9, 1e-6, "", 77),
        ),
        (b"12,9,1,-;NFS: nas.test: lost 2 locks", None),  # a program wrote it
        (b"6,9,1,-;NFSD: starting 10-second grace period", None),
    ],
)
def test_the_kernels_complaints_are_read(line, complaint):
    assert kmsg.parse(line) == complaint


def test_the_counters_of_version_4_mounts_are_read(tmp_path):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mountstats").write_text(MOUNTSTATS)
    assert read_calls(tmp_path) == {"/mnt/a b": Calls(4, reopened=3, refused=2, locks=4)}


@pytest.mark.parametrize(
    ("change", "now", "verdict"),
    [
        (Change.NONE, Calls(1, 0, 0, 1), False),  # the complaint was for another mount
        (Change.NONE, Calls(2, 1, 0, 9), True),  # the lease
        (Change.RESTART, Calls(2, 0, 0, 1), False),  # it has not got to its files yet
        (Change.RESTART, Calls(2, 1, 0, 2), False),  # reclaimed
        (Change.RESTART, Calls(2, 1, 1, 1), None),  # a reclaim was refused, or an open meanwhile
        (Change.RESTART, Calls(2, 1, 1, 2), None),  # a busy mount
        (Change.UNKNOWN, Calls(2, 1, 0, 2), False),
        (Change.UNKNOWN, Calls(2, 0, 0, 1), True),
    ],
)
def test_a_complaint_counts_only_if_the_counters_agree(change, now, verdict):
    assert is_lost(change, Calls(recoveries=1, locks=1), now) is verdict


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (Run(b"a", b"1"), Change.NONE),
        (Run(b"a", b"2"), Change.RESTART),
        (Run(b"b", b"1"), Change.SERVER),
        (Run(b"a", b""), Change.UNKNOWN),
        (None, Change.UNKNOWN),
    ],
)
def test_instances_are_told_apart(now, change):
    assert compare(Run(b"a", b"1"), now) is change


@pytest.mark.parametrize(
    ("version", "is_same_server", "waits"),
    [(3, True, True), (3, False, True), (4, False, True), (4, True, False)],
)
def test_only_version_4_on_the_same_server_moves_under_a_lock(version, is_same_server, waits):
    mount = Mount("/mnt", "/a", "192.0.2.1", "0:47", version=version)
    table = MountTable((mount,), locked={"0:47": "held"})
    assert in_the_way(table, [mount], is_same_server) == ("held" if waits else None)


@pytest.mark.parametrize(
    ("clients", "is_neighbour", "doubt"),
    [
        ([{"10.0.0.2", "10.0.0.3"}, {"10.0.0.2"}], False, None),
        ([{"192.0.2.9"}], True, "as 192.0.2.9,"),
        ([{"10.0.0.2", "192.0.2.9"}, {"192.0.2.9"}], False, "as 192.0.2.9,"),  # an old entry
        ([], True, None),
        ([], False, "does not say"),
        ([{"guest.test"}], True, None),
        ([{"guest.test"}], False, "does not say"),
    ],
)
def test_the_address_must_be_known_to_be_ours_alone(clients, is_neighbour, doubt):
    found = translation.weigh("10.0.0.2", clients, is_neighbour)
    assert doubt in found if doubt else found is None


@pytest.mark.parametrize(("lost", "health"), [(None, "ok"), ("they are lost", "degraded")])
def test_a_lost_lock_shows_in_the_status_and_the_metrics(lost, health):
    volume = documents.volume_status(Decision("data", "/mnt", "mounted", locks=Locks(lost=lost)))
    status = documents.status("kvm", [volume], [], [], MetadataReport(), MountTable())

    validate("status", status)
    assert (status["health"], volume["lost_locks"], volume["reason"]) == (health, lost, lost)
    assert f'guestinit_volume_lost_locks{{volume="data"}} {bool(lost):d}' in metrics.render(status)
