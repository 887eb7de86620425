"""A zone's busy volume follows its server through the relay."""

import re
import time
from ast import literal_eval

import pytest

from guestinit.model import PROBE_PORTS
from tests.lab.servers import GRACE, LEASE
from tests.lab.test_copies import assert_says_older
from tests.lab.test_upgrade import released  # noqa: F401
from tests.lab.versions import REAL_LEASE
from tests.lab.zone import ADDRESSES
from tests.standins import zone as standin


class Moving:
    """Volumes of one server, listed by name."""

    def __init__(self, lab, zone, lease=LEASE, **options):
        self.lab, self.server = lab, lab.server()
        self.server.set_up(lease)
        self.exports = {name: self.server.export(f"/exports/{name}") for name in options}
        self.first = self.server.address
        lab.dns.set_ttl(2)
        self.announce()
        for export in self.exports.values():
            export.write("contents", "")
        zone.provision()
        zone.publish(
            *(
                {"name": n, "nfsvolume": e.at("nas.test"), "mountpoint": f"/mnt/{n}", "options": o}
                for (n, e), o in zip(self.exports.items(), options.values())
            )
        )
        lab.daemon.start()
        for name in options:
            lab.wait_for(name, ready=True)
        self.writers = {name: lab.writer(f"/mnt/{name}", pause=0.2) for name in options}

    def announce(self):
        self.lab.dns.set("nas.test", self.server.address)

    def arrived(self, relayed_from):
        self.announce()
        for name, writer in self.writers.items():
            self.lab.wait_for(name, address=self.server.address, relayed_from=relayed_from)
            writer.wait_for_progress(timeout=GRACE + 60)


def nothing_is_left(lab, zone):
    lab.wait_until(lambda: (zone.addresses(), zone.relay_pid()) == ([], 0), zone.addresses)
    assert lab.run("ip -o address show dev lo scope global").stdout == ""


@pytest.mark.parametrize("brand", standin.PROGRAMS)
def test_a_writer_follows_two_moves_whatever_is_killed_between_them(lab, zone, brand):
    zone.connect_from(PROBE_PORTS)
    moving = Moving(lab, zone, REAL_LEASE, data="vers=4")
    writer, export, first = moving.writers["data"], moving.exports["data"], moving.first

    moving.server.move()
    moving.arrived(relayed_from=first)
    lab.wait_until(lambda: f"python3 ({writer.pid})" in str(lab.wait_for("data")["reason"]))
    assert lab.daemon.published()["health"] == "ok"
    assert "relayed" in [event["kind"] for event in lab.events()]
    assert "may wait" not in lab.daemon.log()

    lab.daemon.kill()
    lab.run("rm -r /run/guestinit /run/guestinit-relay")
    lab.wait_until(lambda: lab.exists("/run/guestinit-relay/relays.json"))
    writer.wait_for_progress()
    lab.run(f"kill -KILL {zone.relay_pid()}")
    assert f"The relay from {first} to" in lab.guestinit("relay", "--list").stdout
    lab.daemon.start()
    moving.arrived(relayed_from=first)

    moving.server.move(subnet="other")
    moving.arrived(relayed_from=first)
    assert not export.rival_can_lock("records")
    writer.verify(export)
    assert writer.lock_events() == ["changed"] and export.rival_can_lock("records")

    lab.wait_for("data", address=moving.server.address, relayed_from=None, ready=True)
    assert lab.mounts()["/mnt/data"]["addr"] == moving.server.address
    nothing_is_left(lab, zone)


@pytest.mark.parametrize(
    ("brand", "version"), [("lx", 3), pytest.param("smartos", 4, marks=pytest.mark.slow)]
)
def test_neither_a_copy_nor_a_stranger_at_the_target_is_relayed_to(lab, zone, brand, version):
    moving = Moving(lab, zone, REAL_LEASE, data=f"vers={version}")
    server, writer, export = moving.server, moving.writers["data"], moving.exports["data"]
    copy = lab.server().serve(export.snapshot())
    stranger = lab.server().export(fsid=export.fsid)
    before = copy.fingerprint(), stranger.fingerprint()
    target = server.move()
    moving.arrived(relayed_from=moving.first)
    lab.wait_until(lambda: '"records"' in lab.read("/var/lib/guestinit/volumes.json"), "a receipt")

    lab.daemon.stop()
    writer.wait_for_progress()
    server.remove_address()
    copy.server.move(target)
    time.sleep(5)  # in which the kernel is reset, and connects again
    lab.daemon.start()
    assert_says_older(lab.wait_for("data", "stale"))

    copy.server.move()
    stranger.server.move(target)
    lab.wait_until(lambda: "none of the" in str(lab.daemon.published()["volumes"][0]["reason"]))
    time.sleep(3)
    assert lab.daemon.published()["health"] != "ok"
    assert "fenced" in [event["kind"] for event in lab.events()]

    stranger.server.move()
    server.move(target)
    moving.arrived(relayed_from=moving.first)
    writer.verify(export)
    assert (copy.fingerprint(), stranger.fingerprint()) == before


@pytest.mark.slow
@pytest.mark.parametrize("brand", ["lx"])
def test_a_mount_that_the_release_relayed_stays_whole(lab, zone, brand, released):  # noqa: F811
    zone.connect_from(range(665, 1024))  # its relay refuses some of the others
    moving = Moving(lab, zone, REAL_LEASE, data="vers=4")
    moving.server.move()
    moving.arrived(relayed_from=moving.first)
    table = "/run/guestinit-relay/relays.json"
    assert "is_fence" not in lab.read(table), "this is not the release"

    lab.daemon.stop()
    released()
    lab.daemon.start()
    lab.wait_until(lambda: "is_fence" in lab.read(table), "the new relay")
    moving.arrived(relayed_from=moving.first)
    assert not moving.exports["data"].rival_can_lock("records")
    moving.writers["data"].verify(moving.exports["data"])
    nothing_is_left(lab, zone)


@pytest.mark.parametrize("brand", ["lx"])
def test_version_3_locks_come_through_a_restart_and_the_volumes_move_back(lab, zone, brand):
    moving = Moving(lab, zone, one="vers=3", two="vers=3")

    moving.server.grace = 90  # as a real server has
    moving.server.restart(move=True)
    moving.arrived(relayed_from=moving.first)
    for name, export in moving.exports.items():
        lab.wait_until(lambda export=export: export.locks("records"), f"{name}'s lock")
    moving.server.run(moving.server.END_GRACE)
    for name, writer in moving.writers.items():
        writer.toggle_lock()
        assert moving.exports[name].rival_can_lock("records")

    moving.server.move(moving.first)
    moving.arrived(relayed_from=None)
    nothing_is_left(lab, zone)
    for name, writer in moving.writers.items():
        writer.toggle_lock()
        writer.verify(moving.exports[name])
        assert writer.lock_events()[-1] == "changed"


@pytest.mark.parametrize("brand", ["lx"])
def test_a_relay_that_fails_is_undone_and_one_that_works_lets_the_hooks_drain(lab, zone, brand):
    moving = Moving(lab, zone, data="vers=4")
    writer = moving.writers["data"]
    stop = f"kill {writer.pid}; while [ -e /proc/{writer.pid} ]; do sleep 0.1; done"
    hooks = f'stop = ["sh", "-c", "{stop}"]\nstart = "touch /mnt/data/started"\n'
    lab.configure(f'[[volume]]\nname = "data"\n{hooks}', "conf.d/hooks.toml")
    lab.daemon.refresh()
    server = "import socket, time; s = socket.create_server(('', 2049)); print(); time.sleep(300)"
    rival = lab.spawn(["exec", "python3", "-uSIc", server])
    lab.wait_until(rival.output)

    moving.server.move()
    moving.announce()
    assert re.search("relayed.*port 2049", lab.wait_for("data", "blocked")["reason"])
    lab.wait_until(lambda: zone.addresses() == [])
    assert "delete-addr" in literal_eval(lab.read(ADDRESSES))["calls"]

    rival.kill()
    lab.wait_until(lambda: "started" in moving.exports["data"].listdir(), "the start hook", 90)
    writer.verify(moving.exports["data"])
    assert lab.mounts()["/mnt/data"]["addr"] == moving.server.address
    nothing_is_left(lab, zone)


@pytest.mark.parametrize("brand", standin.PROGRAMS)
def test_a_mount_made_by_name_is_not_relayed_to_another_volume(lab, zone, brand):
    """Their name leads to the old address, and the new one has a look-alike at their path."""
    moving = Moving(lab, zone, data="vers=4")
    ours, old, new = moving.exports["data"], moving.server, lab.server()
    theirs, apart = old.export("/exports/theirs"), lab.server().export("/exports/theirs")
    for name, export in {"theirs": theirs, "apart": apart}.items():
        export.write("whose", name)
        lab.dns.set(f"{name}.test", export.server.address)
        zone.mount_natively(export.at(f"{name}.test"), f"/srv/{name}")
    new.export("/exports/theirs").write("whose", "a stranger")
    ours = new.serve(ours)

    old.stop()
    old.remove_address()
    moving.server = new
    moving.announce()
    assert "/srv/theirs was mounted by name" in lab.wait_for("data", "blocked")["reason"]
    assert zone.addresses() == []

    lab.run("/bin/umount -cfl /srv/theirs; sed -i '\\|/srv/theirs|d' /etc/mnttab || true")
    lab.wait_for("data", address=new.address, relayed_from=moving.first, timeout=120)
    assert lab.run("cat /srv/apart/whose").stdout == "apart"


@pytest.mark.parametrize("brand", ["lx"])
def test_a_mount_made_by_name_goes_along_to_its_own_server(lab, zone, brand):
    moving = Moving(lab, zone, data="vers=4")
    theirs = moving.server.export("/exports/theirs")
    zone.mount_natively(theirs.at("nas.test"), "/srv/theirs")
    writer = lab.writer("/srv/theirs", pause=0.2, lock=False)

    moving.server.move()
    moving.arrived(relayed_from=moving.first)
    writer.wait_for_progress()
    writer.verify(theirs)
