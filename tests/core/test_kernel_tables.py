"""What the Linux kernel says of its NFS mounts and transports, and what follows from it."""

import mmap
import os
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.linux import conntrack, nfsfs, stalls
from guestinit.linux.mountstats import changes, sections, transports, writes
from guestinit.linux.repoint import ownership, sunrpc
from guestinit.linux.repoint.ownership import Transfer
from guestinit.model import Mount, Writes
from guestinit.runtime import jobs
from tests.lab.waiting import wait_until

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
VOLUMES = """NV SERVER   PORT DEV          FSID                              FSC
v3 c000020a  801 0:41         3e8:0                             no
v4 20010db8000000000000000000000001  801 0:42         7b:1c8      no
v3 c000020a  801 0:43         3e9:0                             no
"""
MOUNTINFO = f"50 25 0:41 / /mnt/a\\040b rw - nfs {A}:/exports/data/ rw,vers=3,addr={B}\n"


def mount(address, first, device="0:41"):
    return Mount(f"/mnt/{device}", "/data", address, device, first_address=first)


def mountstats(sent, received):
    return (
        b"device proc mounted on /proc with fstype proc\n"
        b"device h:/x mounted on /mnt/a\\040b with fstype nfs statvers=1.1\n"
        b"\txprt:\ttcp 700 1 2 0 3 %d %d 0 9 0 2 0 0\n" % (sent, received)
    )


def read(content, pick=transports):
    with TemporaryDirectory() as proc:
        Path(proc, "self").mkdir()
        Path(proc, "self/mountstats").write_bytes(content)
        return {path: pick(section) for path, section in sections(Path(proc))}


def test_a_mounts_changes_and_writes_are_counted():
    content = mountstats(5, 4) + b"\tbytes:\t1 2 3 4 5 %d 7 8\n" % (3 * mmap.PAGESIZE)
    content += b"\t        READ: 9 9 0\n\t       WRITE: 2 2 0\n\t      RENAME: 4 4 0\n"
    assert read(content, changes) == {"/mnt/a b": 6}
    assert read(content, writes) == {"/mnt/a b": Writes(calls=2, pages=3)}


def test_a_moved_mount_shows_both_addresses_and_hidden_superblocks_are_listed():
    seen, v6, sibling = nfsfs.parse_tables(MOUNTINFO.encode(), VOLUMES).mounts
    assert seen == Mount("/mnt/a b", "/exports/data", B, "0:41", first_address=A, host=A)
    assert (v6.mountpoint, v6.address, v6.version) == ("", "2001:db8::1", 4)
    assert (sibling.mountpoint, sibling.address) == ("", B)
    assert nfsfs.parse_volumes(VOLUMES)["0:42"].fsid == (123, 456)


@given(st.integers(0, len(VOLUMES)), st.text("0123456789abcdefv: \n\t", max_size=8), st.binary())
def test_damaged_tables_never_raise(at, noise, junk):
    blocks = nfsfs.parse_volumes(VOLUMES[:at] + noise + VOLUMES[at:])
    assert len(blocks) >= 1
    assert read(mountstats(5, 4) + junk)["/mnt/a b"][0] == (5, 4)


@pytest.fixture
def watcher(tmp_path):
    return stalls.Stalls(tmp_path)


@pytest.fixture
def look(tmp_path, watcher):
    """Sets the kernel's counters, and says whether a stall is reported."""
    for folder in ("self", "net/rpc"):
        (tmp_path / folder).mkdir(parents=True)

    def look(sent, received, begun=None):
        (tmp_path / "self/mountstats").write_bytes(mountstats(sent, received))
        if begun:
            (tmp_path / "net/rpc/nfs").write_text(f"net 0 0 0 0\nrpc {begun} 0 {begun}\n")
        return watcher.look() == {"/mnt/a b"}

    return look


@pytest.mark.parametrize("has_totals", [False, True])
def test_a_request_that_waits_is_reported_and_a_busy_transport_never(look, has_totals):
    counts = [(5, 5), (9, 7), (20, 18), (21, 18), (21, 18), (21, 21), (22, 22), (23, 22)]
    seen = [look(sent, received, sent * has_totals) for sent, received in counts]
    assert seen == [False, False, False, True, False, False, False, True]


def test_a_wait_is_reported_three_times_and_then_left_until_a_new_call(look, watcher):
    backlog = [(10, 5), (20, 15)]  # all begun at once, and sent one after another
    assert [look(*pair, begun=99) for pair in backlog] == [False, False]
    assert [number for number in range(1, 40) if look(25, 15, begun=99)] == [1, 4, 12]
    assert (look(26, 15, begun=99), watcher.interval()) == (False, 0.5)
    assert not any(look(26, 15, begun=99) for _ in range(20))
    assert watcher.interval() == 0.5
    assert (look(26, 15, begun=100), watcher.interval()) == (True, 0.25)


def test_a_call_that_cannot_be_sent_is_reported_but_not_a_busy_containers(look):
    assert not any(look(5, 5, begun=5) for _ in range(8))
    assert [look(5, 5, begun) for begun in range(6, 12)] == [True] + [False] * 5
    assert not any(look(5, 5, begun=11) for _ in range(8))
    assert not look(6, 6, begun=12)


def test_every_transport_is_rewritten_though_some_block_until_a_socket_is_dropped(
    tmp_path, monkeypatch
):
    files = [tmp_path / str(number) / "dstaddr" for number in range(20)]
    for file in files:
        file.parent.mkdir()
        file.touch()
    for file in files[1::2]:
        file.unlink()
        os.mkfifo(file)  # writing to it waits, as for a transport that is connecting or sending
    readers = []

    def drop(_):
        if not readers:
            wait_until(lambda: [file.read_text() for file in files[::2]] == [B] * 10)
            readers.extend(os.open(file, os.O_RDONLY | os.O_NONBLOCK) for file in files[1::2])

    monkeypatch.setattr(sunrpc.sockets, "drop_nfs", drop)
    targets = {file.parent.name: B for file in files}
    sunrpc.repoint(tmp_path, targets, [(A, 2049)])
    for reader in readers:
        with open(reader) as written:
            assert written.read() == B
    assert len(readers) == 10


def test_transports_that_go_while_they_are_listed_are_left_out(tmp_path):
    for name in ("switch-0/xprt-0-local", "switch-1/xprt-1-tcp", "switch-1/xprt-2-tcp"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "switch-0/xprt-0-local/dstaddr").write_text("/run/rpcbind.sock\n")
    (tmp_path / "switch-1/xprt-1-tcp/dstaddr").write_text(f"{A}\n\0")
    (tmp_path / "switch-2").symlink_to("gone")
    assert sunrpc.transports(tmp_path) == {"switch-1/xprt-1-tcp": A}


def test_askers_share_a_listing_of_the_transports_but_none_that_began_before_they_asked(
    tmp_path, monkeypatch
):
    def connect(name, queued):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "dstaddr").write_text(f"{A}\n")
        (tmp_path / name / "xprt_info").write_text(f"tasks_queuelen={queued}\n")

    def list_slowly(switches):
        listings.append(listed := list_at_once(switches))
        may_end.wait(30)
        return listed

    listings, may_end, list_at_once = [], threading.Event(), sunrpc.transports
    monkeypatch.setattr(sunrpc, "transports", list_slowly)
    queues = sunrpc.Queues(tmp_path)
    connect("switch-1/xprt-1-tcp", 0)
    first = jobs.submit(lambda: queues.under_way({A}))
    wait_until(lambda: listings)
    connect("switch-2/xprt-2-tcp", 3)
    later = [jobs.submit(lambda: queues.under_way({A})) for _ in range(50)]
    time.sleep(0.2)  # for them to reach the lock
    may_end.set()

    assert first.result(30) == 0
    assert [each.result(30) for each in later] == [3] * 50
    assert len(listings) < 25
    connect("switch-3/xprt-3-tcp", 1)
    assert queues.under_way({A}) == 4


def test_a_trail_keeps_two_servers_apart_at_one_address():
    moved, resident = mounts = [mount(B, A), mount(B, B, "0:42")]
    transports = {"nfs": B, "lockd": B, "theirs": B}
    known = {A: Transfer(frozenset({"nfs", "lockd"}), frozenset({B}), ended=True)}

    assert len({m.group for m in ownership.group(mounts, transports, known)}) == 2
    assert ownership.owned([moved], mounts, transports, known) == {"nfs": B, "lockd": B}
    assert ownership.owned([resident], mounts, transports, known) == {"theirs": B}
    assert len({m.group for m in ownership.group(mounts, transports, {})}) == 1


def test_a_reused_transport_name_is_dropped_from_its_trail():
    known = {A: Transfer(frozenset({"nfs", "lockd"}), frozenset({B}), ended=True)}
    pruned = ownership.prune(known, [mount(B, A)], {"nfs": B, "lockd": C})
    assert pruned[A].transports == {"nfs"}
    assert ownership.prune(known, [], {"nfs": B, "lockd": B}) == {}


def test_a_transport_left_behind_makes_a_move_torn_unless_another_mount_is_there():
    moved, transports = mount(B, A), {"nfs": B, "lockd": A}
    assert ownership.group([moved], transports, {})[0].route.condition == "torn"
    assert ownership.owned([moved], [moved], transports, {}) == transports
    assert ownership.group([moved, mount(A, A, "0:42")], transports, {})[0].route.is_whole


def test_a_detached_mount_that_has_moved_still_squats_on_its_first_address():
    detached = mount(A, A)._replace(mountpoint="")
    assert ownership.group([detached], {"nfs": B}, {})[0].address == ownership.ELSEWHERE
    assert ownership.group([detached], {"nfs": A}, {})[0].address == A


def test_only_the_kernels_conntrack_entries_that_lead_astray_are_deleted(monkeypatch):
    guest, deleted = "192.0.2.2", []
    astray = [
        conntrack.Entry((guest, 701), (A, 2049), B, b""),
        conntrack.Entry((guest, 52556), (A, 111), A, b""),
        conntrack.Entry((A, 39947), (guest, 743), guest, b""),
    ]
    others = [
        conntrack.Entry((guest, 700), (A, 2049), C, b""),  # redirected already
        conntrack.Entry((guest, 650), (A, 2049), A, b""),  # a probe
        conntrack.Entry((guest, 40000), (A, 22), A, b""),
        conntrack.Entry((A, 40000), (guest, 22), guest, b""),
        conntrack.Entry((guest, 702), (B, 2049), A, b""),  # another mount's, which is led there
        conntrack.Entry((B, 2049), (guest, 703), guest, b""),
    ]
    monkeypatch.setattr(conntrack, "entries", lambda _: others + astray)
    monkeypatch.setattr(conntrack, "delete", deleted.append)
    conntrack.forget(A, C, {(A, 2049)})
    assert deleted == astray


def test_the_counters_of_many_mounts_are_all_read():
    many = b"".join(mountstats(n, n).replace(b"/mnt/a", b"/mnt/%d" % n) for n in range(2000))
    assert read(many) == {f"/mnt/{n} b": [(n, n)] for n in range(2000)}


def test_only_a_transport_that_is_connecting_to_that_server_is_restarted(tmp_path, monkeypatch):
    states = [(A, "CONNECTING BOUND"), (A, "CONNECTED BOUND"), (B, "CONNECTING BOUND")]
    states += [(A, "LOCKED CONNECTED BOUND"), ("192.0.2.77", "LOCKED CONNECTING BOUND")]
    for number, (address, state) in enumerate(states):
        (folder := tmp_path / f"switch-{number}/xprt-{number}-tcp").mkdir(parents=True)
        (folder / "dstaddr").write_text(f"{address}\n")
        (folder / "xprt_state").write_text(f"state= {state}\n")
    written = []
    monkeypatch.setattr(sunrpc, "_rewrite", lambda path, to: written.append((path.name, to)))
    assert sunrpc.restart_connecting(tmp_path, {A, "192.0.2.77"}) == {"192.0.2.77"}
    assert written == [("xprt-0-tcp", A)]
