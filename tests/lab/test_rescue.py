"""`guestinit move`, on stock mounts that nobody was watching."""

import json
import time

import pytest

from tests.cli.schemas import validate
from tests.lab.versions import VERSIONS, Versions

slow = pytest.mark.slow
AS_PACKAGED = "/usr/bin/python3 -I /usr/bin/guestinit"
DEAD = "cd {0}; echo in; until [ -e {1} ]; do sleep 0.2; done; HOME={0}/home PATH={0}/bin:$PATH"
# What was used lately outlasts a pass, and a file with cached pages outlasts its folder.
FORGET = "for _ in 1 2 3; do echo 2 >/proc/sys/vm/drop_caches; done"


class Stock(Versions):
    """Mounts by hand, under writers. Version 3's is by address, and the others' by name."""

    def __init__(self, lab, versions=("3", "4.2"), kind="append", more="hard", **options):
        super().__init__(lab, lease=90, versions=versions, **options)
        lab.publish()
        self.homes = {volume.name: volume.server.address for volume in self.volumes}

        def start(volume):
            source = volume.export.source if volume.name == "v3" else volume.export.at(volume.host)
            lab.mount(source, volume.mountpoint, f"{volume.options},{more}")
            volume.writer = kind and lab.writer(volume.mountpoint, kind=kind, pause=0.2)

        self.each(start)

    def move(self, volume, new=None, *flags):
        old, new = self.homes[volume.name], new or volume.server.address
        result = self.lab.guestinit("move", old, new, "--json", *flags)
        assert result.returncode in (0, 3), result
        outcome = validate("move", json.loads(result.stdout), exact=True)
        assert outcome["ok"] == (result.returncode == 0)
        return outcome

    def move_after_a_restart(self, volume):
        """It needs no word, unless the server went between a write and its reply."""
        if (outcome := self.move(volume))["ok"]:
            return outcome
        assert "has changed there since" in outcome["reason"], outcome
        return self.move(volume, None, "--same-disk")

    def assert_moved(self, volume, outcome):
        assert [(m["outcome"], m["address"]) for m in outcome["mounts"]] == [
            ("moved", volume.server.address)
        ], outcome
        volume.writer.wait_for_progress()

    def finish(self):
        for volume in self.volumes:
            assert not volume.export.rival_can_lock(volume.writer.name), volume.name
        self.verify_writers()

    def kernel(self):
        listing = "nft list ruleset; ip rule; ls /sys/fs/bpf"
        return self.lab.mounts(), self.lab.run(listing).stdout


def remember_everything(lab):
    if "slabs_scanned 0\n" not in lab.read("/proc/vmstat"):
        lab.reboot()
        lab.daemon.stop()


def test_hung_mounts_are_freed_from_a_shell_that_is_on_them_and_never_onto_a_snapshot(lab):
    stock = Stock(lab)
    v3, v4 = stock.volumes
    lab.write("/etc/fstab", f"\n{v3.export.source} /mnt/v3 nfs vers=3,noauto\n")
    copies = stock.each(lambda v, server: server.serve(v.export.snapshot()), stock.servers())
    prints, shells = [copy.fingerprint() for copy in copies], {}
    for volume in stock.volumes:
        command = f"{AS_PACKAGED} move {volume.server.address} {volume.host}"
        dead = DEAD.format(volume.mountpoint, f"/tmp/{volume.name}")
        shells[volume.name] = shell = lab.spawn(f"{dead} {command}; echo freed")
        lab.wait_until(shell.output)
    stock.each(lambda volume: volume.writer.wait_for_progress())
    stock.each(lambda volume: volume.server.move())
    stock.point_at(stock.volumes)

    before = stock.kernel()
    assert stock.move(v3, copies[0].server.address)["cause"] == "older-copy"
    # Its writer has a delegation, and so its kernel no times.
    refused = stock.move(v4, copies[1].server.address)
    assert refused["cause"] in ("older-copy", "unproven") and "older" in refused["reason"], refused
    assert (stock.kernel(), [copy.fingerprint() for copy in copies]) == (before, prints)

    for volume in stock.volumes:
        lab.write(f"/tmp/{volume.name}", "")
        shells[volume.name].wait()
        said = shells[volume.name].output()
        assert f"moved to {volume.server.address}" in said and said.endswith("freed\n"), said
        assert ("line 2 of /etc/fstab" in said, "redirect" in said) == (volume is v3, volume is v4)
        volume.writer.wait_for_progress()
    after = stock.kernel()
    assert [mount["outcome"] for mount in stock.move(v4)["mounts"]] == ["there"]
    assert stock.kernel() == after
    stock.finish()


@slow
def test_doctor_names_it_wrong_servers_are_refused_and_the_daemon_makes_the_move(lab):
    stock = Stock(lab)
    v3, v4 = stock.volumes
    strangers = stock.each(lambda v, server: server.export(fsid=v.export.fsid), stock.servers())
    stock.each(lambda volume: volume.server.move())
    stock.point_at(stock.volumes)
    checks = json.loads(lab.guestinit("doctor", "--json").stdout)["checks"]
    fixes = {check["name"]: check["fix"] for check in checks if not check["ok"]}
    assert fixes["mount /mnt/v3"].endswith(f"move {stock.homes['v3']} NEW-ADDRESS")
    assert fixes["mount /mnt/v4.2"].endswith(f"move {stock.homes['v4.2']} {v4.server.address}")
    assert stock.move(v3, lab.network.fresh_address())["cause"] == "no-answer"
    for volume, stranger in zip(stock.volumes, strangers):
        assert stock.move(volume, stranger.server.address)["cause"] == "another-volume"
        assert stranger.listdir() == []

    lab.daemon.start()
    lab.daemon.refresh()
    assert stock.move(v4, strangers[1].server.address)["cause"] == "another-volume"
    for volume in stock.volumes:
        stock.assert_moved(volume, stock.move(volume))
        assert [mount["outcome"] for mount in stock.move(volume)["mounts"]] == ["there"]
    assert lab.daemon.log().count(": moved") == 2
    assert lab.daemon.refresh()["volumes"] == []
    stock.finish()


@slow
@pytest.mark.reboots
@pytest.mark.parametrize("how", ["restart", "power cut"])
def test_a_server_that_comes_back_elsewhere_with_its_own_disk(lab, how):
    remember_everything(lab)
    stock = Stock(lab, has_journal=True)

    def come_back(volume):
        volume.server.grace = 45
        if how == "restart":
            volume.server.black_hole()
            volume.server.stop()
        else:
            volume.server.cut_power()
        volume.server.move()
        volume.server.restore_power()

    v3, v4 = stock.volumes
    come_back(v3)
    stock.assert_moved(v3, stock.move_after_a_restart(v3))
    come_back(v4)
    if not (outcome := stock.move(v4))["ok"]:  # its folder has no time, or its writer
        assert outcome["cause"] == "unproven" and "--same-disk" in outcome["next"], outcome
        outcome = stock.move(v4, None, "--same-disk")
    stock.assert_moved(v4, outcome)
    stock.finish()


@slow
@pytest.mark.reboots
def test_without_delegations_version_4_tells_a_snapshot_from_a_restart_and_a_flush_is_mended(lab):
    remember_everything(lab)
    stock = Stock(lab, ["4.2"], "overwrite", flavour="ganesha")
    (volume,) = stock.volumes
    stock.in_each_mount("stat .")  # making the writer's files brought no time back for it
    copy = lab.server("ganesha").serve(volume.export.snapshot())
    time.sleep(1)
    volume.writer.wait_for_progress()
    volume.server.remove_address()
    assert stock.move(volume, copy.server.address)["cause"] == "older-copy"
    volume.server.restart(move=True)
    stock.assert_moved(volume, stock.move_after_a_restart(volume))
    lab.run("nft flush ruleset")
    stock.assert_moved(volume, stock.move(volume))
    stock.finish()


@slow
def test_locks_that_are_past_reclaiming_are_named(lab):
    stock = Stock(lab, flavour="ganesha")
    for volume in stock.volumes:
        volume.server.stop()
        volume.server.move()
        volume.server.start(grace=False)
    for volume in stock.volumes:
        outcome = stock.move(volume, None, "--same-disk")
        assert outcome["ok"] and f"({volume.writer.pid})" in str(outcome["todo"]), outcome
        assert "are lost" in outcome["mounts"][0]["lost_locks"]


def test_a_snapshot_that_lacks_only_what_was_closed_and_has_expired_or_been_forgotten(lab):
    """Version 3's lacks a new file, and the others' a change to an old one."""
    stock = Stock(lab, VERSIONS, kind=None, more="actimeo=1")
    stock.on_each_disk(
        "mkdir -p a/b never; echo image | tee held >a/b/old; cd never; touch $(seq 300)"
    )
    stock.in_each_mount("ls . a")
    holder = lab.spawn("exec 3</mnt/v4.0/held; echo open; sleep 600")  # so that it has state
    lab.wait_until(holder.output)
    copies = stock.each(lambda v, server: server.serve(v.export.snapshot()), stock.servers())
    lab.run("echo later >/mnt/v3/a/b/new; echo later | tee -a /mnt/v4.0/a/b/old /mnt/v4.2/a/b/old")
    stock.each(lambda volume: volume.server.move())
    time.sleep(2)

    v3, v40, v42 = zip(stock.volumes, (copy.server.address for copy in copies))
    for wrong, path in [(v3, "a/b'"), (v42, "a/b/old'")]:
        refused = stock.move(*wrong)
        assert refused["cause"] == "older-copy" and path in refused["reason"], refused
    lab.run(FORGET)
    for volume, copy in (v3, v40, v42):
        reader = lab.spawn(f"cat {volume.mountpoint}/a/b/*")
        refused = stock.move(volume, copy)
        assert refused["cause"] == "unproven" and "--same-disk" in refused["next"], refused
        assert stock.move(volume)["ok"]
        reader.wait()
        assert "later" in reader.output()


@slow
@pytest.mark.reboots
def test_a_fixed_mountd_port_or_another_mounts_client_is_no_sign_of_the_server(lab):
    lab.spoiled = True
    stock = Versions(lab, lease=90, versions=("3", "4.2"))
    v3, v4 = stock.volumes
    stock.on_each_disk("mkdir in; echo image >in/old")
    copies = stock.each(lambda v, server: server.serve(v.export.snapshot()), stock.servers())
    for server in (v3.server, copies[0].server):
        server.run("rpc.mountd -p 33333")
    lab.mount(copies[1].source, "/mnt/copy", "vers=4.2")
    for volume in stock.volumes:
        lab.mount(volume.export.source, volume.mountpoint, volume.options)
    assert "mountport=33333" in lab.read("/proc/mounts")
    stock.in_each_mount("echo later >>in/old; sync")
    homes = [volume.server.address for volume in stock.volumes]
    stock.each(lambda volume: volume.server.move())
    lab.run(FORGET)

    for old, copy in zip(homes, copies):
        refused = lab.guestinit("move", old, copy.server.add_address(), "--json")
        assert json.loads(refused.stdout)["cause"] == "unproven", refused
    lab.guestinit("move", homes[1], v4.server.address, check=True)
    lab.guestinit("move", homes[0], v3.server.address, "--same-disk", check=True)


@slow
def test_a_writer_on_version_4_0_follows_its_server_and_not_a_snapshot(lab):
    stock = Stock(lab, ["4.0"])
    (volume,) = stock.volumes
    copy = lab.server().serve(volume.export.snapshot())
    volume.writer.wait_for_progress()
    volume.server.move()
    assert stock.move(volume, copy.server.address)["cause"] in ("older-copy", "unproven")
    stock.assert_moved(volume, stock.move(volume))
    stock.finish()
