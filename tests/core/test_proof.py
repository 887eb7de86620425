"""Telling the same volume from one that only looks like it: each kind of evidence, both ways."""

import copy
import threading
import time
from contextlib import closing

import pytest

from guestinit.model import Identity, Mount, Question, Witness
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.dialect import NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.handles import has_random_id
from guestinit.nfs.proof import Proof
from guestinit.nfs.receipts import Effort
from guestinit.nfs.rpc import Connection
from guestinit.nfs.server import Server
from guestinit.nfs.v3 import Version3
from guestinit.runtime.jobs import submit
from tests.standins import nfs
from tests.standins.disk import BY_NUMBER, PATH, Disk

ALICE = (1000, 1000)
BY_UUID = bytes.fromhex("01000600a27c64e10d934c5fb8a63e9f1720d4cb")
ON_ZFS = bytes.fromhex("9d3e6b1f088c2e47" + "0a002200000000004b1c0000" * 2)


def verdict(disk, kernel=None, notes=None, moving=True, **options):
    return Proof(disk, PATH, kernel, notes, moving).judge(**options).verdict.value


def test_an_open_file_proves_it_whatever_the_fsid():
    ours, twin = Disk().make("open"), Disk().make("open")
    kernel = ours.kernel("open")
    ours.fsid = (8, 0)
    ours.touch("")
    assert (verdict(ours, kernel), verdict(twin, kernel)) == ("same", "different")


@pytest.mark.parametrize("lacking", [0, 63, 64, 299])
def test_a_copy_that_lacks_one_of_many_open_files_is_behind(lacking):
    names, ours = [f"in{number}/open" for number in range(300)], Disk()
    ours.make(*(name.partition("/")[0] for name in names))
    before = copy.deepcopy(ours.files)
    kernel, lagging = ours.make(*names).kernel(*names), copy.deepcopy(ours)
    del lagging.files[names[lacking]]
    lagging.files[f"in{lacking}"] = before[f"in{lacking}"]
    assert (verdict(ours, kernel), verdict(lagging, kernel)) == ("same", "behind")


def test_the_mounts_of_one_file_system_share_the_look_at_its_open_files(monkeypatch):
    names, asked, shown = [f"open{number}" for number in range(300)], [], set()
    ours = Disk().make(*names[1:])
    before = copy.deepcopy(ours)
    kernel, describe = ours.make(names[0]).kernel(*names), Disk.attributes
    monkeypatch.setattr(Disk, "attributes", lambda *a, **k: asked.append(1) or describe(*a, **k))

    def verdicts(disk, shown):
        return {Proof(disk, PATH, kernel, shown=shown).judge().verdict.value for _ in range(20)}

    assert verdicts(ours, shown) == {"same"} and len(asked) < 2 * len(names)
    assert verdicts(before, set()) == {"behind"}


def test_a_noted_file_proves_it_whatever_the_fsid():
    older, ours, newer = (Disk().make("noted") for _ in range(3))
    notes = ours.notes()
    ours.fsid = (8, 0)
    ours.touch("")
    found = [verdict(disk, notes=notes) for disk in (ours, older, newer)]
    assert found == ["same", "different", "unproven"]


def test_notes_still_count_when_the_kernel_has_another_fsid_than_they():
    ours = Disk().make("noted")
    for handles in (True, False):
        kernel, notes = ours.kernel(handles=handles)._replace(fsid=(8, 0)), ours.notes()
        ours.touch("")
        assert verdict(ours, kernel, notes) == "same"


def test_notes_of_another_mount_do_not():
    ours, earlier = Disk(), Disk(BY_UUID).make("noted")
    assert verdict(ours, ours.kernel(), earlier.notes()) == "same"
    assert verdict(earlier, ours.kernel(), earlier.notes()) == "different"


@pytest.mark.parametrize(
    ("root", "expected"), [(BY_UUID, "same"), (ON_ZFS, "same"), (BY_NUMBER, "unproven")]
)
def test_a_root_handle_is_proof_only_with_a_random_id(root, expected):
    ours, other = Disk(root), Disk(root[:5] + b"\x55" + root[6:])
    notes = ours.notes()
    ours.make("since")
    assert (verdict(ours, notes=notes), verdict(other, notes=notes)) == (expected, "different")


@pytest.mark.parametrize(
    ("handle", "is_random"),
    [
        (b"5f0c6f0e-8d3a-4c55-9d0b-0c2f6a1e7b44", True),
        (ON_ZFS + bytes(4), True),  # on version 4
        (bytes.fromhex("0100070002000000000000001ee2a4c6f0a14d7c9b3355e0c7d81f42"), True),
        (bytes.fromhex("010000000008000102000000"), False),  # Linux's, by device number
        (bytes.fromhex("0100c00102000000") + ON_ZFS[8:], False),  # illumos's, on UFS
        (bytes.fromhex("4300 03e8 0e 04 0700000001000000 0200000000".replace(" ", "")), False),
        (bytes.fromhex("01000101 07000000 0c000000 5f3a91c4"), True),  # a file's, on ext4
        (bytes.fromhex("01000101 07000000 0b000000 00000000"), False),  # lost+found's
        (bytes.fromhex("01000181 07000000 8300000000000000 5f3a91c4"), True),  # on XFS
        (bytes.fromhex("01000101 07000000 0a00 220000000000 4b1c0000"), False),  # on ZFS
        (bytes.fromhex("430003e8 12 44 0700000001000000 01 0c000000 5f3a91c4 00"), True),  # Ganesha
        (bytes.fromhex("0cc175b9c0f1b6a831c399e269772661"), False),  # rclone's
    ],
)
def test_which_handles_have_a_random_id(handle, is_random):
    assert has_random_id(handle) is is_random


def test_an_untouched_root_proves_an_empty_volume():
    ours, twin = Disk(), Disk()
    assert [verdict(disk, ours.kernel()) for disk in (ours, twin)] == ["same", "unproven"]
    assert verdict(ours) == "unproven"


def test_a_volume_that_we_emptied_is_the_same():
    ours = Disk().make("noted")
    notes = ours.notes()
    ours.remove("noted")
    assert verdict(ours, ours.kernel(), notes) == "same"


@pytest.mark.parametrize("use", ["changed", "accessed"])
@pytest.mark.parametrize("has_notes", [True, False])
def test_without_handles_an_open_file_is_known_by_path_number_and_time(use, has_notes):
    ours, twin = Disk(), Disk()
    notes = ours.notes() if has_notes else None
    for disk in (ours, twin):
        disk.make("in", "in/open")
    kernel = ours.kernel("in/open", handles=False)
    ours.touch("")
    setattr(ours.files["in/open"], use, ours.now())
    assert (verdict(ours, kernel, notes), verdict(twin, kernel, notes)) == ("same", "unproven")


def test_a_cached_file_proves_an_idle_volume_and_gets_it_noted():
    ours, twin = Disk(), Disk()
    notes = ours.notes()
    ours.make("closed"), twin.make("closed")
    cached = {"closed": ours.witness("closed", handles=False)}.get
    assert verdict(twin, notes=notes, cached=cached) == "unproven"
    finding = Proof(ours, PATH, None, notes).judge(cached=cached)
    assert (finding.verdict.value, finding.identity) == ("same", ours.notes())


def test_a_root_handle_is_no_better_for_being_cached_or_open():
    ours, twin = Disk(), Disk()
    root = ours.witness("")
    for disk, expected in ((ours, "same"), (twin, "unproven")):
        assert verdict(disk, cached={"": root}.get) == expected
        assert verdict(disk, Identity(4, ours.fsid, None, None, (root,))) == expected


@pytest.mark.parametrize("checks_subtrees", [False, True])
@pytest.mark.parametrize("evidence", ["notes", "handle", "path"])
def test_where_root_is_squashed_the_owner_asks(evidence, checks_subtrees):
    ours, twin = disks = [Disk(owner=ALICE).make("hers", owner=ALICE) for _ in range(2)]
    for disk in disks:
        disk.squashes, disk.checks_subtrees = True, checks_subtrees
    kernel = None if evidence == "notes" else ours.kernel("hers", handles=evidence == "handle")
    notes = ours.notes() if evidence == "notes" else None
    ours.touch("")
    assert verdict(ours, kernel, notes) == "same"
    assert verdict(twin, kernel, notes) != "same"


def test_a_file_that_nobody_of_ours_may_reach_is_no_evidence_against():
    ours = Disk(BY_UUID).make("private", owner=ALICE).make("private/roots")
    ours.squashes = ours.checks_subtrees = True
    ours.files["private"].changed = ours.files["private/roots"].changed
    assert verdict(ours, ours.kernel("private/roots")) == "same"


@pytest.mark.parametrize("handles", [True, False])
@pytest.mark.parametrize("root", [BY_NUMBER, BY_UUID])
def test_an_open_file_that_was_renamed_over_is_told_from_one_that_a_copy_lacks(root, handles):
    ours = Disk(root).make("noted", "in")
    lagging, notes = copy.deepcopy(ours), ours.notes()
    kernel = ours.make("in/open").kernel("in/open", handles=handles)
    ours.make("in/open")
    assert (verdict(ours, kernel, notes), verdict(lagging, kernel, notes)) == ("same", "behind")
    assert verdict(lagging, kernel, notes, moving=False) == "same"


def test_a_file_that_has_a_handle_is_never_asked_for_its_times():
    ours = Disk().make("open", "other")
    ours.delegated = {"open", "other"}
    assert verdict(ours, ours.kernel("open", "other"), ours.notes()) == "same"


def test_a_file_that_the_server_is_busy_with_does_not_hold_up_the_proof(monkeypatch):
    ours = Disk().make("busy", "open")
    kernel, attributes = ours.kernel("busy", "open"), ours.attributes

    def delay(handle, *arguments, **options):
        if handle == ours.files["busy"].handle:
            raise NotReadyError
        return attributes(handle, *arguments, **options)

    monkeypatch.setattr(ours, "attributes", delay)
    assert verdict(ours, kernel) == "same"


# Over the wire, with sdc-nfs's habits


class Triton1:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    def ask(self, notes, current=False):
        mount = Mount("/mnt", "/", "127.0.0.1" if current else "192.0.2.1", "0:50")
        with closing(Server("127.0.0.1", self.port)) as server:
            question = Question("127.0.0.1", self.port, "data", "/", (3,), mount)
            return server.answer(question, Knowledge(notes), 5)


@pytest.fixture
def triton1(tmp_path):
    for name in "abcd":
        (tmp_path / name).touch()
    files = nfs.Files(tmp_path)
    with nfs.serving(files, "127.0.0.1", [0]) as (listener,):
        server = Triton1(tmp_path, listener.server_address[1])
        server.listener, server.files = listener, files
        root = Witness(files.handle_of(str(tmp_path))[4:], tmp_path.stat().st_ino)
        server.notes = server.ask(Identity(3, (0, 0), root), current=True).identity
        assert len(server.notes.witnesses) == 4
        yield server


@pytest.mark.parametrize("current", [False, True])
def test_sdc_nfs_is_the_same_after_a_reboot_and_a_rename_over_every_noted_file(triton1, current):
    triton1.files.reboot()
    for name in "abcd":
        (triton1.folder / "new").touch()
        triton1.files.move(triton1.folder / "new", triton1.folder / name)
    assert triton1.ask(triton1.notes, current).verdict.value == "same"


def test_files_that_are_asked_for_together_each_get_their_own_answer(triton1):
    known = {witness.handle: witness.fileid for witness in triton1.notes.witnesses}
    with closing(Connection("127.0.0.1", triton1.port, 5)) as connection:
        found = Version3(connection).attributes_of([b"unknown", *known])
    assert {handle: each.fileid for handle, each in found.items()} == known


def test_another_sdc_nfs_on_the_very_same_files_is_not(triton1):
    triton1.listener.files = nfs.Files(triton1.folder)
    triton1.listener.files.fsid = triton1.files.fsid
    assert triton1.ask(triton1.notes).verdict.value == "different"


@pytest.mark.parametrize("status", [10008, 10013])
def test_a_server_that_asks_us_to_wait_is_alive_and_not_yet_proven(triton1, monkeypatch, status):
    def refuse(*_):
        raise OSError(status, "not now")

    monkeypatch.setitem(nfs.PROCEDURES, (nfs.NFS, 1), refuse)
    here, elsewhere = (triton1.ask(triton1.notes, current) for current in (True, False))
    assert here.verdict.is_acceptable and not elsewhere.verdict.is_acceptable
    assert here.detail == elsewhere.detail == "it is not ready yet"


def test_a_silent_server_holds_up_no_other_proof():
    asked, released = threading.Event(), threading.Event()
    silent, well = Disk(), Disk()
    silent.attributes = lambda *_, **__: asked.set() or released.wait()
    submit(Export(silent, PATH).top)
    try:
        assert asked.wait(60)
        assert submit(Export(well, PATH).top).result(60).fileid
    finally:
        released.set()


def test_sdc_nfs_gives_receipts_though_it_lists_no_attributes(triton1):
    (triton1.folder / "in").mkdir()
    (triton1.folder / "in/new").write_text("ours")
    question = Question(
        "127.0.0.1", triton1.port, "data", "/", (3,), Mount("/mnt", "/", "127.0.0.1", "0:50")
    )
    with closing(Server("127.0.0.1", triton1.port)) as server:
        notes = triton1.notes._replace(changed=time.time_ns())
        taken = server.take_receipts(question, Knowledge(notes), Effort(8, commits=True), 5)
    stable = {each.path: each.stable for each in taken.receipts}
    assert stable[""] and stable["in"] == (triton1.folder / "in").stat().st_ctime_ns
