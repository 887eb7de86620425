"""Telling a copy that lacks a stable change from the volume itself, whatever has befallen it."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.brands.base import Insight
from guestinit.model import ClientId, Instance, Mount, Question, Writes
from guestinit.nfs import receipts
from guestinit.nfs.export import Export
from guestinit.nfs.instance import Signs
from guestinit.nfs.proof import Proof
from guestinit.nfs.receipts import Effort
from guestinit.volumes import scribe
from tests.standins.disk import PATH, Disk

ALICE = (1000, 1000)
FAR = Effort(pages=128)


def noted(disk, before=None, effort=FAR, open_files=()):
    export = Export(disk, PATH)
    files = receipts.renew(export, before.receipts if before else (), effort, open_files)
    return (before or disk.notes())._replace(receipts=receipts.commit(export, files)[0])


def is_running(disk, notes):
    return Signs(lambda: nullcontext(disk)).show(Export(disk, PATH), notes)


def verdict(disk, notes, kernel=None, moving=True, **options):
    return Proof(disk, PATH, kernel, notes, moving).judge(**options).verdict.value


@pytest.fixture
def ours():
    return Disk().make("old", "a", "a/b", "a/b/file")


@pytest.mark.parametrize("moving", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda disk: disk.touch("a/b/file"),
        lambda disk: disk.make("a/b/new"),
        lambda disk: disk.make("a/c", "a/c/d", *(f"a/c/d/{n}" for n in range(20))),
        lambda disk: disk.remove("a/b/file"),
    ],
    ids=["overwritten", "made", "a tree", "removed"],
)
def test_a_snapshot_from_before_a_change_is_behind(ours, change, moving):
    notes, before = noted(ours), ours.snapshot()
    change(ours)
    notes = noted(ours, notes)
    found = [verdict(disk, notes, moving=moving) for disk in (ours, ours.snapshot(), before)]
    assert found == ["same", "same", "behind"]


def test_it_says_how_far(ours):
    before = ours.snapshot()
    ours.files["a/b/file"].changed += 15 * 10**9
    assert "15 s older" in Proof(before, PATH, None, noted(ours)).judge().detail


def test_a_kernel_that_was_never_told_a_files_new_time_excuses_nothing(ours):
    """sdc-nfs sends no attributes with a write."""
    kernel, before = ours.kernel("a/b/file")._replace(version=3), ours.snapshot()
    ours.touch("a/b/file")
    assert verdict(before, noted(ours)._replace(version=3), kernel) == "behind"


def test_a_zone_searches_for_a_new_file_as_soon_as_it_has_seen_its_folder_change(ours):
    def take_receipts(_question, known, effort, _timeout):
        return noted(ours, known.notes, effort)

    first, mount = noted(ours), Mount("/mnt/data", PATH, "192.0.2.1", "1")
    question = Question(mount.address, mount.port, "data", PATH, (3,), mount)
    brand = SimpleNamespace(insight=Insight())
    writer = scribe.Scribe(brand, SimpleNamespace(identity=lambda _: first), None)
    desk = scribe._Desk(SimpleNamespace(take_receipts=take_receipts))
    book = scribe._Book([question])
    writer._look(desk, book, 100, lambda _: None)
    ours.make("new")
    for now in (102, 104):
        writer._look(desk, book, now, lambda _: None)
    assert "new" in [receipt.path for receipt in book.notes[question].receipts]


def test_an_open_file_is_found_without_a_search(ours):
    before = ours.snapshot()
    ours.touch("a/b/file")
    assert verdict(before, noted(ours, effort=Effort(pages=1))) == "same"
    notes = noted(ours, effort=Effort(), open_files=ours.kernel("a/b/file").witnesses)
    assert verdict(before, notes) == "behind"


def test_the_kernel_alone_knows_of_a_change_in_the_root(ours):
    before = ours.snapshot()
    assert verdict(before, None, ours.make("new").kernel("old")) == "behind"


def test_a_power_cut_may_take_what_was_not_committed(ours):
    notes = noted(ours)
    ours.touch("a/b/file")
    notes = notes._replace(receipts=receipts.renew(Export(ours, PATH), notes.receipts, FAR))
    kernel = ours.kernel("a/b/file")
    ours.cut_power()
    assert verdict(ours, notes, kernel) == "same"


@pytest.mark.parametrize("change", [Disk.touch, Disk.make, Disk.remove])
def test_another_client_may_truncate_replace_or_remove_our_file(ours, change):
    notes, kernel = noted(ours), ours.kernel("a/b/file")
    change(ours, "a/b/file")
    assert verdict(ours, notes, kernel) == "same"


def test_a_clock_that_was_set_back_is_followed_and_copies_are_still_told(ours):
    ours.files["old"].changed = ours.files["a/b/file"].changed = 10**12
    notes = noted(ours)
    ours.files["a/b/file"].changed += 10**8
    before_the_step = ours.snapshot()
    ours.touch("a/b/file")
    assert verdict(ours, notes, is_same_server=True) == "same"
    notes, before = noted(ours, notes), ours.snapshot()
    ours.touch("a/b/file")
    notes = noted(ours, notes)
    ours.touch("a/b/file")
    found = [verdict(disk, notes) for disk in (ours, before, before_the_step)]
    assert found == ["same", "behind", "behind"]


def test_the_kernels_time_for_the_root_gives_way_to_a_later_receipt(ours):
    ours.files[""].changed = 10**12
    notes, kernel = noted(ours), ours.kernel()
    assert verdict(ours, noted(ours.make("after the step"), notes), kernel) == "same"


def test_a_server_that_is_stopping_does_not_wipe_the_receipts(ours):
    notes = noted(ours)
    export = Export(ours, PATH, notes.root)
    ours.files.clear()
    with pytest.raises(receipts.RefusedError):
        receipts.renew(export, notes.receipts, Effort())


@pytest.mark.parametrize("moving", [True, False])
def test_a_hash_of_a_path_proves_nothing(moving):
    ours, other = (Disk(hashes_paths=True).make("open", "idle") for _ in range(2))
    notes, kernel = noted(ours), ours.kernel("open")
    ours.touch(""), ours.touch("open")
    assert verdict(ours, notes, kernel, moving=moving) == "same"
    assert verdict(other, notes, kernel, moving=moving) == ("unproven" if moving else "different")


@pytest.mark.parametrize("restriction", ["is_read_only", "squashes"])
def test_a_right_that_would_be_lost_is_named(ours, restriction):
    files, export = noted(ours).receipts, Export(ours, PATH)
    assert receipts.lost_right(export, files, "rw") == ""
    setattr(ours, restriction, True)
    assert "would not let root change" in receipts.lost_right(export, files, "rw")
    assert receipts.lost_right(export, files, "ro") == ""
    for file in ours.files.values():  # then it may be the new owner's doing
        file.owner = ALICE
    assert receipts.lost_right(Export(ours, PATH), files, "rw") == ""


@pytest.mark.parametrize(
    ("verifier", "is_telling"),
    [(b"\1\2\3\4\5\6\7\10", True), (bytes(8), False), (b"\x6b\x37\x12\x01" + bytes(4), False)],
    ids=["Linux's", "sdc-nfs's", "Ganesha's"],
)
def test_which_verifiers_tell_a_running_server(ours, verifier, is_telling):
    notes, ours.verifier = noted(ours)._replace(instance=Instance(verifier=verifier)), verifier
    found = [is_running(disk, notes) for disk in (ours, ours.snapshot())]
    assert found == [is_telling, False]


@pytest.mark.parametrize(("made", "expected"), [(float("inf"), False), (float("-inf"), True)])
def test_a_verifier_counts_only_once_the_client_id_may_have_lapsed(ours, made, expected):
    running = Instance(ClientId(0, b"", b"", b"", made), ours.verifier)
    assert is_running(ours, noted(ours)._replace(instance=running)) is expected


PATHS = st.sampled_from(["old", "x", "a/x", "a/y", "a/b/file", "a/b/x"])


@given(st.lists(st.tuples(st.sampled_from(["write", "make", "remove"]), PATHS), max_size=12))
def test_every_earlier_state_is_behind_and_the_latest_never_is(steps):
    disk = Disk().make("old", "a", "a/b", "a/b/file")
    notes, earlier = noted(disk), []
    for step, path in steps:
        earlier.append(disk.snapshot())
        exists = path in disk.files
        {"write": disk.touch, "remove": disk.remove}.get(step * exists, disk.make)(path)
        notes = noted(disk, notes)
    disk.cut_power()
    assert verdict(disk, notes) == "same"
    assert not {"same", "unproven"} & {verdict(copy, notes) for copy in earlier}


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ("91c2386b d0369c6a", "91c2386b d9369c6a", True),
        ("91c2386b d0369c6a", "92c2386b d9369c6a", False),  # restarted
        ("91c2386b d0369c6a", "91c2386b c0369c6a", False),  # rolled back with its memory
        ("91c2386b d0369c6a", "91c2386b 41e07713", False),  # a twin that started with it
        ("6b38c291 00000001", "6b38c291 00000101", False),  # Ganesha counts from one
    ],
)
def test_after_a_lease_linuxs_server_is_known_by_how_it_numbers_clients(
    ours, earlier, later, expected
):
    lapsed, new = (ClientId(0, b"", bytes.fromhex(n), b"", float("-inf")) for n in (earlier, later))
    ours.register = lambda: new
    assert is_running(ours, noted(ours)._replace(instance=Instance(lapsed))) is expected


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (Writes(10, 640, unstable=0), True),
        (Writes(60, 640.2, unstable=1), True),  # small records, each synced
        (Writes(60, 3840, unstable=3300), False),  # a stream that has not been committed
        (Writes(60, 3840, unstable=900), True),
        (Writes(10, 640, unstable=64), False),
        (Writes(15, 640.1, unstable=900, is_calm=True), True),  # those are another disk's
        (Writes(60, 3840, unstable=3300, is_calm=True), False),  # a gap in a stream
    ],
)
def test_when_the_kernel_has_committed_what_it_had_written(later, expected):
    assert later.has_committed(Writes(10, 640, unstable=64)) is expected
