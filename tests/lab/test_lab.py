"""The lab itself, proven with stock mounts: what the other lab tests take for granted."""

import time

import pytest

from tests.lab.waiting import LabError


@pytest.mark.parametrize("version", ["3", "4.1"])
def test_a_stock_mount_hangs_while_its_server_is_away(lab, version):
    export = lab.server().export()
    home = export.server.address
    lab.mount(export.source, "/mnt/data", f"vers={version}")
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


def test_a_reset_clears_hung_mounts_and_every_other_trace(lab):
    lab.network.add_second()
    moved, silent = lab.server(subnet="ipv6"), lab.server(subnet="second")
    for server, version in [(moved, "3"), (silent, "4.1")]:
        lab.mount(server.export().source, f"/mnt/v{version}", f"vers={version}")
    writers = [lab.writer("/mnt/v3"), lab.writer("/mnt/v4.1")]
    hosts = lab.read("/etc/hosts")
    lab.write("/etc/hosts", "192.0.2.9 stray\n")
    moved.move()
    silent.black_hole()
    lab.network.remove_second()
    time.sleep(1)

    lab.reset()

    assert lab.mounts() == {}
    assert lab.listdir("/mnt") == []
    assert not any(writer.process.running() for writer in writers)
    assert lab.read("/etc/hosts") == hosts
    assert "tcp" not in lab.run("ls /sys/kernel/sunrpc/xprt-switches/*", check=False).stdout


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


def test_a_restart_keeps_the_data_and_a_recreated_export_is_stale(lab):
    export = lab.server().export()
    lab.mount(export.source, "/mnt/data", "vers=4.1")
    writer = lab.writer("/mnt/data")
    export.server.restart()
    writer.wait_for_progress()
    writer.verify(export)

    export.recreate()
    assert export.listdir() == []
    assert "Stale file handle" in lab.run("touch /mnt/data/new", check=False).stderr


def test_names_change_expire_and_stop(lab):
    def resolve(name):
        return lab.run(["getent", "hosts", name], check=False).stdout.split()[:1]

    assert resolve("data.example.test") == []
    lab.dns.set("data.example.test", "192.0.2.11")
    assert resolve("data.example.test") == ["192.0.2.11"]
    assert ("A", "data.example.test") in lab.dns.queries()

    lab.dns.set_ttl(7)
    lab.dns.alias("alias.example.test", "data.example.test")
    ask = "import dns.resolver as r; print(r.resolve('alias.example.test').rrset)"
    assert "data.example.test. 7 IN A 192.0.2.11" in lab.run(["python3", "-c", ask]).stdout

    lab.dns.stop()
    assert resolve("data.example.test") == []


def test_the_guest_looks_like_tritons(lab):
    assert lab.read("/sys/class/dmi/id/product_name") == "SmartDC HVM\n"
    lab.metadata.values["greeting"] = "hello"
    ask = "exec 3<>/dev/ttyS1; stty raw -echo <&3; echo GET greeting >&3; head -n 3 <&3"
    assert lab.run(ask).stdout == "SUCCESS\nhello\n.\n"


def test_a_command_has_a_deadline(lab):
    with pytest.raises(TimeoutError):
        lab.run("sleep 600", timeout=0.2)


def test_servers_and_names_are_back_before_a_reboot_needs_them(lab):
    export = lab.server().export()
    export.write("hello", "kept")
    lab.dns.set("data.example.test", export.server.address)
    lab.write("/etc/fstab", f"{export.at('data.example.test')} /mnt/data nfs retry=0 0 0\n")
    lab.write(
        "/etc/systemd/system/reader.service",
        "[Unit]\nAfter=remote-fs.target\n"
        "[Service]\nType=oneshot\nExecStart=cp /mnt/data/hello /run/seen\n",
    )
    lab.write("/etc/systemd/system/multi-user.target.d/reader.conf", "[Unit]\nWants=reader.service")

    lab.reboot()

    assert lab.read("/run/seen") == "kept"
