"""The zone brands on Linux's NFS client, behind stand-ins for the native programs."""

from pathlib import Path

import pytest

from guestinit.brands import BRANDS
from tests.lab.zone import entry
from tests.standins import zone as standin

SELFCHECK = Path(__file__).parents[2] / "tools/selfcheck.py"


@pytest.mark.parametrize("brand", BRANDS)
def test_the_contract(lab, zone, brand):
    server = lab.server()
    data, _ = server.export("/exports/data"), server.export("/exports/other")
    addresses = [server.address, server.add_address()]
    lab.run(["python3", "/opt/lab/tests/lab/inside/contract.py", brand, *addresses], timeout=180)
    assert sorted(data.read("written")) == ["3", "4"]


@pytest.mark.parametrize("brand", ["lx", "smartos"])
def test_a_zone_boots_adopts_and_moves(lab, zone, brand):
    server = lab.server()
    exports = {name: server.export(f"/exports/{name}") for name in ("idle", "busy", "hooked")}
    for name in ("idle", "hooked"):  # and one starts empty
        exports[name].write("contents", name)
    first = server.address

    def point(address, *names):
        zone.publish(*({"name": n, "nfsvolume": exports[n].at(address)} for n in names))
        lab.run("systemctl reload guestinit")

    def address_of(name):
        return lab.mounts()[f"/mnt/{name}"]["addr"]

    # One volume is there before guestinit, and in use.
    zone.provision(*(entry(name, export) for name, export in exports.items()))
    zone.mount_natively(exports["busy"].source, "/mnt/busy")
    busy = lab.writer("/mnt/busy")
    lab.guestinit("boot", "--timeout", "100", check=True)
    assert [address_of(name) for name in exports] == [first] * 3
    assert sum(call.startswith("mount") for call in zone.calls()) == 3
    if brand == "smartos":
        assert standin.nfs_client_mounts(lab.read("/etc/vfstab")) == []
    else:
        lab.run("pgrep -x lx_lockd")
    versions = {options["vers"] for options in lab.mounts().values()}
    assert versions == {"smartos": {"4.0"}, "lx": {"3"}}[brand]

    hooked = lab.writer("/mnt/hooked")
    stop = f"kill {hooked.pid}; while [ -e /proc/{hooked.pid} ]; do sleep 0.1; done"
    start = "grep /mnt/hooked /proc/mounts >>/tmp/started"
    hooks = f'stop = ["sh", "-c", "{stop}"]\nstart = ["sh", "-c", "{start}"]\n'
    lab.configure(f'[[volume]]\nname = "hooked"\n{hooks}', "conf.d/hooks.toml")
    lab.daemon.start()

    # A planned move: the old address still answers.
    second = server.add_address()
    point(second, *exports)
    lab.wait_for("idle", address=second)
    lab.wait_for("hooked", address=second)
    lab.wait_until(lambda: lab.read("/tmp/started"), "the start hook")
    assert lab.read("/tmp/started").count(f",addr={second}") == 1
    hooked.verify(exports["hooked"])

    # `fuser` has 3 s, which its stand-in can miss in a busy guest. It is asked at each try.
    lab.wait_until(lambda: f"python3 ({busy.pid})" in lab.wait_for("busy", "blocked")["reason"])
    assert address_of("busy") == first
    busy.wait_for_progress()
    busy.verify(exports["busy"])
    lab.wait_for("busy", address=second)

    # An unplanned one: the old address is dead.
    lab.write("/mnt/idle/kept", "before the move")
    third = server.move(subnet="other")
    point(third, *exports)
    for name in exports:
        lab.wait_for(name, address=third)
        assert address_of(name) == third
    assert lab.read("/mnt/idle/kept") == "before the move"
    assert len(lab.read("/tmp/started").splitlines()) == 1  # nothing had to be stopped

    assert {options["vers"] for options in lab.mounts().values()} == versions

    calls = zone.calls()
    lab.guestinit("refresh", check=True)
    assert zone.calls() == calls


@pytest.mark.parametrize("brand", ["lx"])
def test_nothing_is_mounted_in_a_users_folder_until_root_has_that(lab, zone, brand):
    export = lab.server().export()
    lab.run("install -d -o nobody /srv/home")
    zone.provision({"name": "data", "nfsvolume": export.source, "mountpoint": "/srv/home/data"})
    refused = lab.guestinit("refresh")
    assert (refused.returncode, lab.mounts()) == (3, {})
    assert "a user other than root can change /srv/home" in refused.stdout + refused.stderr
    lab.run("chown root /srv/home")
    lab.guestinit("refresh", check=True)
    assert [*lab.mounts()] == ["/srv/home/data"]


@pytest.mark.parametrize("brand", ["lx"])
@pytest.mark.slow
def test_the_self_check_passes_and_leaves_nothing_behind(lab, zone, brand):
    export = lab.server().export()
    source, first, second = export.source, export.server.address, export.server.add_address()
    lab.write("/tmp/selfcheck.py", SELFCHECK.read_text())
    person = "until [ -e /tmp/gone ]; do sleep 0.2; done; echo"
    check = lab.spawn(
        f"({person}) | python3 /tmp/selfcheck.py --brand {brand} --relay --dead {source} {second}"
    )
    lab.wait_until(lambda: "Enter" in check.output() or "FAILED" in check.output(), "it", 180)
    export.server.remove_address(first)
    lab.write("/tmp/gone", "")
    check.wait(120)
    assert check.output().count("ok      ") == 8, check.output()
    assert (lab.mounts(), export.listdir()) == ({}, [])
    assert not [name for name in lab.listdir("/var/tmp") if name.startswith("guestinit")]


@pytest.mark.parametrize("brand", standin.PROGRAMS)
@pytest.mark.slow
def test_the_self_check_needs_only_one_address(lab, zone, brand):
    export = lab.server().export()
    lab.write("/tmp/selfcheck.py", SELFCHECK.read_text())
    command = ["python3", "/tmp/selfcheck.py", "--brand", brand, export.source]
    report = lab.run(command, check=False, timeout=240)
    assert (report.returncode, report.stdout.count("\nok      ")) == (0, 8), report.stdout
    assert (lab.mounts(), export.listdir(), zone.addresses(), zone.relay_pid()) == ({}, [], [], 0)
    assert not [name for name in lab.listdir("/var/tmp") if name.startswith("guestinit")]
