"""The kernel is the record: the agent may die, and lose every file, at any moment."""

import json

import pytest

from tests.lab.scenario import assert_well_but_for_stranded_locks

CRASH = "/opt/lab/tests/lab/inside/crash.py"
FILES = "find /var/lib/guestinit /run/guestinit -type f"


def crash(lab, when, target):
    result = lab.run(["python3", CRASH, when, f"guestinit.{target}", "refresh"], check=False)
    assert result.returncode in (137, -9), (target, result)


def refresh(lab):
    return json.loads(lab.guestinit("refresh", "--json").stdout)


def unlimited(lab):
    lab.configure("[metadata]\nburst = 1000\n")


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_mount_and_an_unmount_is_made_good(lab, scenario):
    """F22."""
    unlimited(lab)
    volume = scenario.add(options="vers=3")
    for when, target in [
        ("after", "volumes.mountpoints:prepare"),
        ("before", "linux.mounting:mount"),
        ("after", "linux.mounting:mount"),
    ]:
        crash(lab, when, target)
    assert refresh(lab)["health"] == "ok"
    assert [path for path, kind, _ in lab.mount_table() if kind == "nfs"] == ["/mnt/data"]

    scenario.remove(volume)
    crash(lab, "before", "linux.mounting:unmount")
    crash(lab, "after", "linux.mounting:unmount")
    assert (refresh(lab)["volumes"], lab.mounts()) == ([], {})
    lab.run("mkdir -p /mnt/data; touch /mnt/data/unsealed")


def test_a_kill_at_each_step_of_a_move_is_made_good(lab, scenario):
    """F22."""
    unlimited(lab)
    volume = scenario.add(options="vers=3,nconnect=2")
    assert refresh(lab)["health"] == "ok"
    scenario.write()
    for strategy, when, target in [
        ("repoint", "before", "linux.repoint.sunrpc:repoint"),
        ("repoint", "before", "linux.sockets:drop_nfs"),
        ("repoint", "before", "linux.repoint.repointer:Repointer.confirm"),
        ("redirect", "after", "linux.redirect:Redirector._switch"),
    ]:
        lab.configure(f'strategy = "{strategy}"\n[metadata]\nburst = 1000\n')
        address = scenario.move(volume)
        crash(lab, when, target)
        (status,) = refresh(lab)["volumes"]
        assert (status["state"], status["address"]) == ("mounted", address), target
        volume.writer.wait_for_progress(timeout=20)
    scenario.verify()


def test_half_a_move_is_finished_even_with_every_file_lost(lab, scenario):
    volume = scenario.add(options="vers=3,nconnect=2")
    scenario.start()
    lab.daemon.kill()
    lab.run("rm -r /var/lib/guestinit /run/guestinit")
    old, new = volume.server.address, volume.server.add_address()
    # A write that meets a transport while it is sending is never woken, so it is made again.
    lab.run(f"""
        for switch in /sys/kernel/sunrpc/xprt-switches/*; do
            grep -q num_xprts=2 $switch/xprt_switch_info || continue
            for transport in $switch/xprt-*-tcp; do
                until timeout 2 sh -c "echo {new} >$transport/dstaddr"; do :; done
            done
        done
    """)
    assert lab.mounts()["/mnt/data"]["addr"] == new
    volume.server.remove_address(old)
    scenario.announce(volume, new)

    assert_well_but_for_stranded_locks(report := refresh(lab))
    assert [(v["state"], v["ready"]) for v in report["volumes"]] == [("mounted", True)]
    assert old not in lab.run("cat /sys/kernel/sunrpc/xprt-switches/*/xprt-*-tcp/dstaddr").stdout
    scenario.verify()


def test_it_adopts_moves_and_spares_mounts_that_it_cannot_show_are_its_own(lab, scenario):
    """F27."""
    by_fstab, forgotten = scenario.add("fstab", "vers=3"), scenario.add("forgotten")
    clash = scenario.add("clash")
    elsewhere = lab.server().export("/exports/admin")
    lab.mount(by_fstab.export.source, "/mnt/fstab", "vers=3")
    lab.mount(elsewhere.source, "/mnt/clash")
    lab.daemon.start()
    assert "somebody else has mounted" in lab.wait_for("clash", "blocked")["reason"]
    lab.wait_for("fstab"), lab.wait_for("forgotten")
    scenario.write(by_fstab, forgotten)
    scenario.move(forgotten)
    scenario.arrived(forgotten)

    lab.daemon.kill()
    lab.run("rm -r /var/lib/guestinit /run/guestinit")
    scenario.move(by_fstab), scenario.move(forgotten)
    lab.daemon.start()
    scenario.arrived(by_fstab), scenario.arrived(forgotten)
    scenario.verify(by_fstab, forgotten)

    for volume in (by_fstab, forgotten, clash):
        scenario.remove(volume)
    assert refresh(lab)["volumes"] == []
    lab.guestinit("shutdown", check=True)
    assert sorted(lab.mounts()) == ["/mnt/clash", "/mnt/forgotten", "/mnt/fstab"]


@pytest.mark.slow
def test_damaged_files_and_a_full_or_read_only_disk_cost_nothing_but_hints(lab, scenario):
    """F23."""
    lab.run("""
        for folder in /var/lib/guestinit /run/guestinit; do
            mount --mkdir -t tmpfs -o size=256k state $folder
        done
    """)
    volume = scenario.add(named=True)
    scenario.start()
    device = lab.run("grep /mnt/data /proc/self/mountinfo").stdout.split()[:3]
    fill = "cat /dev/zero >$folder/filler || true"
    for damage in [
        f'{FILES} | while read file; do truncate -s 20 "$file"; done',
        f"""{FILES} | xargs sed -i 's/"\\(claims\\|volumes\\|trails\\|tokens\\)":/"gone":/'""",
        f"{FILES} -delete; for folder in /var/lib/guestinit /run/guestinit; do {fill}; done",
        "mount -o remount,ro /var/lib/guestinit; mount -o remount,ro /run/guestinit",
    ]:
        lab.daemon.kill()
        lab.run(damage)
        lab.daemon.start()
        pid = lab.daemon.pid()
        scenario.move(volume)
        volume.writer.wait_for_progress()
        assert lab.daemon.pid() == pid

    assert lab.run("grep /mnt/data /proc/self/mountinfo").stdout.split()[:3] == device
    assert "a pass failed" not in lab.daemon.log()
    scenario.verify()


@pytest.mark.slow
def test_one_copy_acts_at_a_time_even_after_its_files_are_deleted(lab, scenario):
    volume = scenario.add()
    scenario.start()
    lab.run("rm -r /run/guestinit /var/lib/guestinit")
    lab.wait_until(lambda: lab.exists("/run/guestinit/control/sock"))

    second = lab.guestinit("run")
    assert (second.returncode, "another guestinit daemon" in second.stderr) == (1, True)
    scenario.move(volume)
    lab.run("for copy in 1 2 3; do guestinit refresh & done; wait")
    scenario.arrived(volume)
    assert lab.daemon.log().count("data: moved") == 1
    scenario.verify()


def test_writers_carry_on_when_the_guests_own_address_changes(lab, scenario):
    """Another guest may have the old one, so the version 3 lock under it is left to a person."""
    v3, v4 = scenario.add("v3", "vers=3"), scenario.add("v4", "vers=4.1")
    scenario.start()
    lab.run("ip address delete 192.0.2.2/24 dev eth0; ip address add 192.0.2.3/24 dev eth0")
    for volume in scenario.volumes:
        volume.writer.wait_for_progress(timeout=30)
    lab.wait_for("v3", stranded_locks=True)
    scenario.verify(v4)

    v3.writer.verify(v3.export)
    lab.wait_until(lambda: "192.0.2.2, which this guest has lost" in str(scenario.status(v3)))
    v3.server.run(f"echo {v3.export.path} >/proc/fs/nfsd/unlock_filesystem")
    lab.guestinit("remount", "v3", check=True)
    assert v3.export.rival_can_lock("records") and lab.status()["health"] == "ok"
