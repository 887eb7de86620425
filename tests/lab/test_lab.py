"""The lab itself, proven with stock mounts: what the other lab tests take for granted."""

import time

import pytest

from tests.lab.waiting import LabError
from tests.lab.writer import expected

LATE_WRITER = """
import os, time
file = os.open("/mnt/first/records", os.O_WRONLY | os.O_CREAT | os.O_SYNC)
os.write(file, b"first\\n")
print("open")
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
print("writing")
os.pwrite(file, b"early\\n", 0)
"""


def test_a_stock_mount_hangs_while_its_server_is_away(lab):
    export = lab.server().export()
    home = export.server.address
    lab.mount(export.source, "/mnt/data", "vers=3")
    writer = lab.writer("/mnt/data")
    assert export.locks("records")
    assert not export.rival_can_lock("records")
    assert export.read_bytes("records.unsynced") == b""

    export.server.move(subnet="other")
    with pytest.raises(TimeoutError):
        writer.wait_for_progress(timeout=1)

    export.server.move(home)
    writer.wait_for_progress()
    assert writer.longest_gap() > 1
    writer.verify(export)
    assert export.rival_can_lock("records")

    export.write("records.unsynced", "lost")
    with pytest.raises(AssertionError, match="differs on the server"):
        writer.verify(export)


@pytest.mark.parametrize(
    ("flavour", "works", "fails"),
    [
        ("triton1", "vers=3,nolock,mountport=1892", "vers=4"),
        ("v4", "vers=4.0", "vers=3"),
        ("v4.1", "vers=4.1", "vers=4.0"),
    ],
)
def test_a_flavour_serves_only_its_versions(lab, flavour, works, fails):
    export = lab.server(flavour).export("/zones/a b/data")
    export.write("hello", flavour)
    with pytest.raises(LabError, match=r"mount\.nfs"):
        lab.mount(export.source, "/mnt/data", f"{fails},retry=0")
    lab.mount(export.source, "/mnt/data", works)
    assert lab.read("/mnt/data/hello") == flavour
    if flavour == "triton1":
        assert "nlockmgr" not in lab.run(["rpcinfo", "-p", export.server.address]).stdout


def test_two_servers_can_look_alike(lab):
    twins = [lab.server().export(fsid=7), lab.server().export(fsid=7)]
    for number, export in enumerate(twins):
        export.write("which", str(number))
        lab.mount(export.source, f"/mnt/{number}", "vers=3")
        assert lab.read(f"/mnt/{number}/which") == str(number)
    assert lab.run("stat -c %i /mnt/0 /mnt/1").stdout.split() == ["2", "2"]
    assert lab.read("/proc/fs/nfsfs/volumes").count(" 7:0 ") == 2


@pytest.mark.parametrize("flavour", ["default", "ganesha", "sdc-nfs"])
def test_a_stock_mount_takes_a_snapshot_for_its_volume_and_loses_records(lab, flavour):
    export = lab.server(flavour).export()
    lab.mount(export.source, "/mnt/data", "vers=3,nolock")
    writer = lab.writer("/mnt/data")
    copy = lab.server(flavour).serve(export.snapshot())
    before, home = copy.fingerprint(), export.server.address
    enough = len(writer.syncs()) + 33  # for a whole page, as the kernel sends its last one again
    lab.wait_until(lambda: len(writer.syncs()) > enough)

    export.server.remove_address()
    copy.server.move(home)
    writer.wait_for_progress()
    assert copy.fingerprint() != before
    with pytest.raises(AssertionError, match="records differs on the server"):
        writer.verify(copy)


def test_a_power_cut_loses_what_was_not_synced_and_a_stock_mount_sends_it_again(lab):
    export = lab.server("default").export(has_journal=True)
    lab.mount(export.source, "/mnt/data", "vers=3")
    kinds = ("append", "overwrite", "sqlite", "stream")
    writers = [lab.writer("/mnt/data", name=kind, kind=kind, lock=False) for kind in kinds]
    # A restarted server cannot tell that a REMOVE is a repeat, and its ENOENT fails a transaction.
    writers[2].stop()
    export.server.throttle(16)
    lab.wait_until(lambda: 1 << 20 < export.size("stream") % (4 << 20) < 2 << 20)
    export.server.black_hole()
    shown = export.size("stream")

    export.server.cut_power()
    assert export.size("stream") < shown
    for writer in writers[0], writers[3]:
        assert writer.records_on(export).startswith(expected(writer.kind, len(writer.syncs())))
    export.server.restore_power()
    for writer in writers:
        writer.ask_to_stop()
    for writer in writers:
        writer.verify(export)


@pytest.mark.parametrize("flavour", ["default", "ganesha"])
def test_a_stalled_node_undoes_what_was_written_through_a_second_one(lab, flavour):
    export = lab.server(flavour).export()
    second = lab.server(flavour).serve(export)
    lab.mount(export.source, "/mnt/first", "vers=3")
    lab.mount(second.source, "/mnt/second", "vers=3")
    writer = lab.spawn(["exec", "python3", "-SIuc", LATE_WRITER])
    lab.wait_until(lambda: writer.output() == "open\n", writer.output)

    export.server.stall(5)
    lab.write("/tmp/go", "")
    lab.wait_until(lambda: "writing" in writer.output(), writer.output)
    time.sleep(0.5)
    lab.run("echo later >/mnt/second/records")
    assert export.read("records") == "later\n"
    export.server.wake()
    writer.wait()
    assert export.read("records") == "early\n"


def test_an_export_can_give_one_network_fewer_rights(lab):
    export = lab.server("default").export()
    export.restrict("other", "ro")
    lab.mount(export.source, "/mnt/main", "vers=3")
    lab.mount(export.at(export.server.add_address(subnet="other")), "/mnt/other", "vers=3")
    lab.run("touch /mnt/main/file")
    assert lab.listdir("/mnt/other") == ["file", "lost+found"]
    assert "cannot touch" in lab.run("touch /mnt/other/file", check=False).stderr


def test_two_rclones_honour_each_others_handles(lab):
    ours, theirs = lab.server("rclone").export(), lab.server("rclone").export()
    theirs.write("records", "")
    lab.mount(ours.source, "/mnt/data", "vers=3,nolock")
    writer, home = lab.writer("/mnt/data"), ours.server.address
    ours.server.remove_address()
    theirs.server.move(home)
    writer.wait_for_progress()
    assert theirs.size("records")


def test_a_command_has_a_deadline(lab):
    with pytest.raises(TimeoutError):
        lab.run("sleep 600", timeout=0.2)
