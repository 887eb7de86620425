"""Moves that could send a mount to the wrong server, or leave it hanging."""

import re
import time

import pytest

from guestinit.model import KERNEL_PORTS
from tests.lab.servers import LEASE

STRATEGIES = ["repoint", "redirect"]


def events(lab, kind):
    return lab.daemon.log().count(f": {kind}: ")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_quick_moves_and_one_back_settle_on_the_last_address(lab, scenario, strategy):
    """F2."""
    lab.configure(f'strategy = "{strategy}"')
    volumes = scenario.add("v3", "vers=3", named=True), scenario.add("v4", named=True)
    scenario.start()
    homes = [volume.server.address for volume in volumes]

    for volume in volumes:
        passing = scenario.move(volume)
        lab.wait_until(
            lambda v=volume, a=passing: any(
                s["address"] == a for s in lab.daemon.published()["volumes"]
            ),
            every=0.02,
        )
        scenario.move(volume, subnet="other")
    for volume in volumes:
        scenario.arrived(volume)
    for volume, home in zip(volumes, homes):
        scenario.move(volume, home)
    for volume in volumes:
        scenario.arrived(volume)

    assert lab.run("nft list tables").stdout == "table inet guestinit_fence\n"
    scenario.verify()


@pytest.mark.slow
def test_a_name_with_rotating_addresses_moves_nothing_until_its_address_dies(lab, scenario):
    """F4, with two exports of one server, and a third mount that is somebody else's."""
    lab.dns.set_ttl(1)
    server = lab.server()
    first, second = server.address, server.add_address()
    one = scenario.add("one", "vers=3", server.export("/exports/one"), named=True)
    two = scenario.add("two", "vers=4.1", server.export("/exports/two"))
    two.host = one.host
    scenario.announce(one, first, second)
    scenario.start()
    used = lab.mounts()["/mnt/one"]["addr"]
    foreign = server.export("/exports/foreign")
    lab.mount(foreign.at(used), "/srv/foreign", "vers=3")
    bystander = lab.writer("/srv/foreign")

    for order in ((second, first), (first, second)):
        lab.dns.set(one.host, *order)
        assert lab.daemon.refresh()["health"] == "ok"
    assert events(lab, "moved") == 0

    server.remove_address(used)
    scenario.arrived(one), scenario.arrived(two)
    bystander.wait_for_progress()
    bystander.verify(foreign)
    scenario.verify()


def test_a_mount_that_shares_the_connection_vetoes_a_move_that_would_strand_it(lab, scenario):
    volume = scenario.add(options="vers=3")
    scenario.start()
    home, left = volume.server.address, volume.server.export("/exports/left")
    lab.mount(left.source, "/srv/left", "vers=3")

    volume.server.remove_address()
    left.remove()
    scenario.move(volume)

    status = lab.wait_for("data", "blocked", address=home)
    assert "shares its connection with /srv/left" in status["reason"]
    lab.run("umount -i -c /srv/left", check=False)
    scenario.arrived(volume)
    scenario.verify()


@pytest.mark.slow
@pytest.mark.reboots
def test_two_volumes_trade_addresses(lab, scenario):
    """Nothing is in flight at the trade: the kernel would send that to whoever has the address.

    Version 4 renews its lease at any time, and would lose its open files so. It holds none here.
    """
    lab.configure("[metadata]\ninterval = 5\n")
    pairs = [(scenario.add(f"a{v}", f"vers={v}"), scenario.add(f"b{v}", f"vers={v}")) for v in "34"]
    for volume in scenario.volumes:  # with no file open, an empty volume could not prove itself
        volume.export.write("first", volume.name)
    scenario.start(writers=False)
    lab.spoiled = True  # an unmount would wait for the wrong server
    scripts = {
        "vers=3": "exec 3>>{file}; echo one >&3; sync; {pause}; echo two >&3",
        "vers=4": "echo one >{file}; {pause}; echo two >>{file}",
    }
    holders = []
    for volume in scenario.volumes:
        pause = f"touch /tmp/{volume.name}; until [ -e /tmp/go ]; do sleep 0.5; done"
        script = scripts[volume.options].format(pause=pause, file=f"{volume.mountpoint}/held")
        holders.append(lab.spawn(script))
    lab.wait_until(lambda: all(lab.exists(f"/tmp/{v.name}") for v in scenario.volumes))

    for a, b in pairs:
        of_a, of_b = a.server.address, b.server.address
        a.server.remove_address()
        scenario.move(b, of_a), scenario.move(a, of_b)
    for volume in scenario.volumes:
        scenario.arrived(volume)

    lab.write("/tmp/go", "")
    for holder, volume in zip(holders, scenario.volumes):
        holder.wait()
        assert (holder.output(), volume.export.read("held")) == ("", "one\ntwo\n")
    assert events(lab, "remounted") == 0


@pytest.mark.slow
@pytest.mark.reboots
def test_two_volumes_trade_addresses_with_version_4_files_open(lab, scenario):
    """The trade is announced only after a lease has been renewed, so the race is always run."""
    lab.configure("[metadata]\ninterval = 5\n")
    a, b = volumes = scenario.add("a", "vers=4"), scenario.add("b", "vers=4")
    scenario.start(writers=False)
    script = (
        "exec 3>>{0}/held; echo one >&3; sync; touch /tmp/{1}; {2}; echo two >&3; sync {0}/held"
    )
    pause = "until [ -e /tmp/go ]; do sleep 0.5; done"
    holders = [lab.spawn(script.format(v.mountpoint, v.name, pause)) for v in volumes]
    lab.wait_until(lambda: all(lab.exists(f"/tmp/{v.name}") for v in volumes))

    of_a, of_b = a.server.address, b.server.address
    a.server.remove_address()
    b.server.move(of_a), a.server.move(of_b)
    time.sleep(2 * LEASE)
    for volume in volumes:
        scenario.announce(volume, volume.server.address)
    for volume in volumes:
        scenario.arrived(volume)

    lab.write("/tmp/go", "")
    for holder, volume in zip(holders, volumes):
        holder.wait()
        assert (holder.output(), volume.export.read("held")) == ("", "one\ntwo\n")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_new_volume_on_a_moved_volumes_old_address_never_reaches_its_server(
    lab, scenario, strategy
):
    lab.configure(f'strategy = "{strategy}"')
    moved = scenario.add("moved", "vers=3")
    scenario.start(writers=False)
    vacated = moved.server.address
    scenario.move(moved)
    lab.daemon.refresh()
    scenario.arrived(moved)

    twin = lab.server(address=vacated).export(fsid=moved.export.fsid)
    scenario.add("new", "vers=3", twin)
    lab.daemon.refresh()
    assert "guestinit remount moved" in lab.wait_for("new", "blocked")["reason"]
    assert "/mnt/new" not in lab.mounts()

    lab.guestinit("remount", "moved", check=True)
    lab.wait_for("new", address=vacated)
    lab.run("echo new >/mnt/new/whose; echo moved >/mnt/moved/whose")
    assert (twin.read("whose"), moved.export.read("whose")) == ("new\n", "moved\n")


def test_a_stranger_on_the_current_address_is_left_for_the_real_volume(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    volume.export.write("mine", "mine")
    scenario.start(writers=False)
    stranger, home = lab.server().export(fsid=volume.export.fsid + 5000), volume.server.address

    volume.server.move()
    stranger.server.move(home)
    lab.daemon.refresh()
    assert "no longer serves this volume" in lab.wait_for("data", "stale")["reason"]

    scenario.announce(volume, volume.server.address)
    scenario.arrived(volume)
    assert lab.run("cat /mnt/data/mine").stdout == "mine"
    assert (stranger.listdir(), events(lab, "remounted")) == ([], 0)


@pytest.mark.slow
def test_nested_volumes_and_a_containers_bind_mount_follow(lab, scenario):
    outer = scenario.add("outer", "vers=3,actimeo=1")
    sibling = outer.server.export("/exports/sibling")
    same = scenario.add("same", "vers=3,actimeo=1", sibling, mountpoint="/mnt/outer/same")
    apart = scenario.add("apart", mountpoint="/mnt/outer/deep/apart")
    scenario.start()
    container = lab.spawn("""
        mkdir /srv/view
        exec unshare -m sh -ec '
            mount --bind /mnt/outer/deep/apart /srv/view
            exec 3>>/srv/view/contained; echo one >&3; touch /tmp/ready
            until [ -e /tmp/go ]; do sleep 0.5; done; echo two >&3'
    """)
    lab.wait_until(lambda: lab.exists("/tmp/ready"))

    outer.server.remove_address(), apart.server.remove_address()
    lab.wait_for("outer", "unreachable"), lab.wait_for("apart", "unreachable")
    scenario.move(apart)
    apart.writer.wait_for_progress()  # while the way to its mountpoint is still dead
    scenario.announce(same, scenario.move(outer))
    for volume in scenario.volumes:
        scenario.arrived(volume)

    lab.write("/tmp/go", "")
    container.wait()
    assert apart.export.read("contained") == "one\ntwo\n"
    scenario.verify()


@pytest.mark.slow
def test_servers_that_offer_only_version_4_are_mounted_and_followed(lab, scenario):
    for flavour in ("v4", "v4.1"):
        scenario.add(flavour, export=lab.server(flavour).export())
    scenario.start()
    for volume in scenario.volumes:
        scenario.move(volume)
    for volume in scenario.volumes:
        scenario.arrived(volume)
    scenario.verify()


def test_several_callers_do_not_wait_out_tcps_backoff_when_their_server_returns(lab, scenario):
    volume = scenario.add(options="vers=3")
    scenario.start()
    others = [lab.writer(volume.mountpoint, name=name, lock=False) for name in ("one", "two")]
    home = volume.server.address
    mounts = f"dst {home}:2049 and sport ge :{KERNEL_PORTS[0]}"

    def socket(state, showing=""):
        return re.findall(rf"{showing}.* (sk:\w+)", lab.run(f"ss -Htneo {state} {mounts}").stdout)

    volume.server.black_hole()
    lab.wait_for("data", "unreachable")
    lab.run(f"ss -Ktn {mounts}")
    (backing_off,) = lab.wait_until(lambda: socket("state syn-sent", r"timer:\(on,1\dsec"))
    volume.server.restore()

    volume.writer.wait_for_progress()
    assert socket("state established") not in ([], [backing_off])
    for writer in others:
        writer.verify(volume.export)
    scenario.verify()


def test_a_slow_server_is_not_taken_for_a_moved_one(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    scenario.start()
    first = volume.server.address
    scenario.announce(volume, first, volume.server.add_address())
    lab.daemon.refresh()
    asked, connects = len(lab.metadata.requests), "awk '/xprt:/ {print $5}' /proc/self/mountstats"
    connections = lab.run(connects).stdout

    # Its disk stops for three seconds at a time, while its host still acknowledges packets.
    volume.server.run(
        "for turn in 1 2 3; do fsfreeze -f /exports/data; sleep 3; fsfreeze -u /exports/data; done"
    )

    volume.writer.wait_for_progress()
    assert volume.writer.longest_gap() > 2.5
    assert (len(lab.metadata.requests), "unreachable" in lab.daemon.log()) == (asked, False)
    assert (scenario.status(volume)["address"], lab.run(connects).stdout) == (first, connections)
    scenario.verify()


def test_a_recreated_export_is_stale_until_it_is_remounted(lab, scenario):
    """F5."""
    idle, busy = scenario.add("idle", "vers=3"), scenario.add("busy", "vers=4.1")
    scenario.start(writers=False)
    holder = lab.spawn("exec sleep 600 3>/mnt/busy/held")
    lab.wait_until(lambda: busy.export.listdir())

    idle.export.recreate(), busy.export.recreate(fsid=busy.export.fsid)
    for volume in scenario.volumes:
        volume.export.write("fresh", "fresh")
        assert f"`guestinit remount {volume.name}`" in lab.wait_for(volume.name, "stale")["next"]
    assert events(lab, "remounted") == 0

    lab.guestinit("remount", "idle", "--yes")
    refused = lab.guestinit("remount", "busy", "--yes")
    assert (refused.returncode, f"sleep ({holder.pid})" in refused.stderr) == (1, True)
    forced = lab.guestinit("remount", "busy", "--force", "--yes", check=True)
    assert f"sleep ({holder.pid})" in forced.stderr
    assert lab.run("cat /mnt/idle/fresh /mnt/busy/fresh").stdout == "freshfresh"
    assert lab.daemon.refresh()["health"] == "ok"
