"""Another server takes a volume's address, or a source names one by mistake."""

import time

import pytest

from guestinit.model import KERNEL_PORTS
from tests.lab.servers import LEASE
from tests.lab.strangers import assert_unvisited, stranger_for

# Each is a name, its options and its subnet. IPv6 moves by `redirect`.
KINDS = [
    ("v3", "vers=3,nconnect=4", "main"),
    ("v4", "vers=4.2", "main"),
    ("unreserved", "vers=4.1,noresvport", "main"),
    ("six", "vers=4.1", "ipv6"),
]


def fenced(lab):
    listing = lab.run("nft list set inet guestinit_fence closed_ip", check=False).stdout
    return [word for word in listing.split() if word.count(".") == 3]


@pytest.mark.parametrize(
    "outage",
    [
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(3, marks=pytest.mark.core),
        pytest.param(35, marks=pytest.mark.slow),
    ],
)
def test_a_stranger_that_takes_the_address_never_hears_from_a_writer(lab, scenario, outage):
    """The longest outage outlasts a fence that is not renewed."""
    volumes = []
    for name, options, subnet in KINDS:
        server = lab.server(subnet=subnet)
        server.lease = 90  # as real servers have, and longer than any of these outages
        volumes.append(scenario.add(name, options, server.export(), named=True))
    stranger = stranger_for(lab, volumes)
    scenario.start()

    for volume, (_, _, subnet) in zip(volumes, KINDS):
        volume.server.move(subnet=subnet)
        if not outage:
            stranger.server.add_address(volume.server.former_addresses[-1])
    time.sleep(outage)
    stranger.server.set_addresses([volume.server.former_addresses[-1] for volume in volumes])
    for volume in volumes:
        lab.wait_for(volume.name, "stale")
    time.sleep(8)  # for the kernel to try again, and for a reset to be forgotten

    for volume in volumes:
        scenario.announce(volume, volume.server.address)
    lab.daemon.refresh()
    for volume in volumes:
        scenario.arrived(volume)
    assert_unvisited(stranger)
    scenario.verify()


def test_nor_does_one_that_takes_the_address_that_a_move_was_waiting_for(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    stranger = stranger_for(lab, [volume])
    scenario.start()
    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    assert "lock" in lab.wait_for("data", "blocked")["reason"]

    vacated, address = volume.server.addresses, volume.server.move()
    lab.wait_until(lambda: fenced(lab))
    stranger.server.set_addresses(vacated)
    time.sleep(8)  # for the kernel to try again

    scenario.announce(volume, address)
    scenario.arrived(volume)
    assert_unvisited(stranger)
    scenario.verify()


def test_an_idle_version_4_file_can_be_written_once_its_server_is_back(lab, scenario):
    volume = scenario.add(options="vers=4.2")
    stranger, home = stranger_for(lab, [volume]), volume.server.address
    scenario.start(writers=False)
    holder = lab.spawn(
        "exec 3>>/mnt/data/held; echo one >&3; sync; touch /tmp/open; "
        "until [ -e /tmp/go ]; do sleep 0.5; done; echo two >&3; sync /mnt/data/held"
    )
    lab.wait_until(lambda: lab.exists("/tmp/open"))

    volume.server.remove_address()
    stranger.server.move(home)
    lab.wait_for("data", "stale")
    time.sleep(LEASE)
    stranger.server.remove_address()
    volume.server.add_address(home)
    lab.wait_for("data", ready=True)

    lab.write("/tmp/go", "")
    holder.wait()
    assert (holder.output(), volume.export.read("held")) == ("", "one\ntwo\n")
    assert_unvisited(stranger)


@pytest.mark.parametrize("options", ["vers=3", "vers=4.2"])
def test_a_reset_of_the_mounts_connection_alone_is_not_waited_out(lab, scenario, options):
    volume = scenario.add(options=options)
    scenario.start()
    home, resets = volume.server.address, "inet guestinit_fence reset_ip"
    lab.wait_until(lambda: lab.run(f"nft list set {resets}", check=False).returncode == 0)

    # It would lapse by itself in 5 s, so only a longer one shows that guestinit has lifted it.
    lab.run(f"nft add element {resets} '{{ {home} timeout 10m }}'")
    assert home in volume.server.run(f"ss -KHtn dport ge :{KERNEL_PORTS[0]}").stdout
    volume.writer.wait_for_progress(timeout=40)
    assert home not in lab.run(f"nft list set {resets}").stdout
    scenario.verify()


def test_a_fence_spares_other_programs_comes_back_and_lapses_without_the_daemon(lab, scenario):
    volume = scenario.add(options="vers=3")
    home = volume.server.address
    scenario.start()

    volume.server.remove_address()
    lab.wait_until(lambda: fenced(lab) == [home])
    lab.run("nft flush ruleset")
    lab.wait_until(lambda: fenced(lab) == [home], timeout=8)

    lab.daemon.stop()
    volume.server.add_address(home)
    lab.run(f"bash -c ': </dev/tcp/{home}/2049'", timeout=10)
    assert fenced(lab) == [home]
    lab.wait_until(lambda: not fenced(lab), timeout=40)
    volume.writer.wait_for_progress(timeout=120)
    scenario.verify()

    lab.guestinit("clean", check=True)
    assert lab.run("nft list ruleset").stdout == ""


@pytest.mark.slow
def test_remount_asks_before_a_wrong_volume_and_the_right_one_is_taken_back(lab, scenario):
    volume, other = scenario.add(options="vers=3", named=True), lab.server().export()
    volume.export.write("whose", "mine"), other.write("whose", "another's")
    scenario.start(writers=False)

    def remount(answer):
        command = f"echo {answer} | script -qec 'guestinit remount data' /dev/null"
        return lab.run(command, check=False, timeout=120)

    scenario.announce(volume, other.server.address)
    lab.daemon.refresh()
    assert lab.wait_for("data", "blocked")["next"].startswith("correct dns")
    declined = remount("n")
    assert (declined.returncode, "has not proved" in declined.stdout) == (1, True), declined
    assert lab.run("cat /mnt/data/whose").stdout == "mine"
    assert remount("y").returncode == 0
    assert lab.run("cat /mnt/data/whose").stdout == "another's"

    scenario.announce(volume, volume.server.address)
    lab.daemon.refresh()
    scenario.arrived(volume)
    assert lab.run("cat /mnt/data/whose").stdout == "mine"


@pytest.mark.slow
def test_writers_on_a_dead_server_get_errors_and_exit_when_it_is_forced_off(lab, scenario):
    volumes = [scenario.add(f"v{v}", f"vers={v}", named=True) for v in ("3", "4.2")]
    scenario.start(writers=False)
    write = "exec dd if=/dev/zero of={}/file bs=4k oflag=dsync 2>&1"
    writers = [lab.spawn(write.format(volume.mountpoint)) for volume in volumes]
    lab.wait_until(lambda: all(volume.export.listdir() for volume in volumes))

    successor = lab.server().export()
    for volume, writer in zip(volumes, writers):
        volume.server.remove_address()
        scenario.announce(volume, successor.server.address)
        lab.wait_for(volume.name, "blocked")
        lab.guestinit("remount", volume.name, "--force", "--yes", check=True)
        writer.wait(30)
        assert "error" in writer.output()
    assert successor.listdir() == []
