"""The `redirect` strategy: for IPv6, and for kernels that cannot repoint a transport."""

import json

import pytest

ADMINISTRATORS = (
    "table inet admin { chain input { type filter hook input priority 0; tcp dport 9 drop; }; }"
)


def tables(lab):
    """Other than the fences', which is there for as long as a volume is mounted."""
    return [line for line in lab.run("nft list tables").stdout.splitlines() if "fence" not in line]


def test_it_is_chosen_for_ipv6_and_on_a_kernel_without_the_sunrpc_files(lab, scenario):
    v6 = [
        scenario.add(f"six{version}", f"vers={version}", lab.server(subnet="ipv6").export())
        for version in "34"
    ]
    scenario.start()
    for volume in v6:
        scenario.move(volume, subnet="ipv6")
    for volume in v6:
        scenario.arrived(volume)
    assert tables(lab) == ["table ip6 guestinit"]

    lab.run("mount -t tmpfs none /sys/kernel/sunrpc")
    v4 = scenario.add_each_protocol()
    assert {volume["state"] for volume in lab.daemon.refresh()["volumes"]} == {"mounted"}
    scenario.write(*v4)
    lab.network.add_second()
    for volume, subnet in zip(v4, ("main", "other", "second")):
        scenario.move(volume, subnet=subnet)
    for volume in v4:
        scenario.arrived(volume)
    assert sorted(tables(lab)) == ["table ip guestinit", "table ip6 guestinit"]
    scenario.verify()


@pytest.mark.slow
def test_its_rules_are_narrow_come_back_and_go_with_the_mount(lab, scenario):
    """F27 and F28 too."""
    lab.configure('strategy = "redirect"')
    lab.run(["nft", ADMINISTRATORS])
    volume = scenario.add(options="vers=3")
    scenario.start()
    old = volume.server.address
    scenario.move(volume)
    scenario.arrived(volume)

    successor = lab.server(address=old)
    greet = "import socket; socket.create_server(('', 80)).accept()[0].send(b'successor')"
    successor.namespace.spawn(["exec", "python3", "-SIc", greet])
    read = f"bash -c 'cat </dev/tcp/{old}/80'"
    assert lab.wait_until(lambda: lab.run(read, check=False).stdout) == "successor"
    successor.remove_address()

    rules = lab.run("nft -a list table ip guestinit").stdout
    lab.daemon.restart()
    assert json.loads(lab.guestinit("refresh", "--json").stdout)["volumes"][0]["ready"]
    assert lab.run("nft -a list table ip guestinit").stdout == rules  # the handles show any reload

    lab.run(["nft", f"flush ruleset; {ADMINISTRATORS}"])
    lab.wait_until(lambda: "table ip guestinit" in tables(lab))
    scenario.arrived(volume)

    scenario.remove(volume)
    lab.daemon.refresh()
    lab.run("umount -l -i /mnt/data")
    lab.daemon.refresh()
    assert "table ip guestinit" in tables(lab)
    volume.writer.wait_for_progress()
    volume.writer.verify(volume.export)
    lab.wait_until(lambda: tables(lab) == ["table inet admin"])
