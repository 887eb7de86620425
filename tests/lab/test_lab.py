"""The lab itself, proven with stock mounts: what the other lab tests take for granted."""

import pytest

from tests.lab.waiting import LabError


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


def test_a_command_has_a_deadline(lab):
    with pytest.raises(TimeoutError):
        lab.run("sleep 600", timeout=0.2)
