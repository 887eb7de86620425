"""The `redirect` strategy: for IPv6, and for kernels that cannot repoint a transport."""

import json

import pytest

from tests.lab.scenario import assert_well_but_for_stranded_locks

ADMINISTRATORS = (
    "table inet admin { chain input { type filter hook input priority 0; tcp dport 9 drop; }; }"
)

STATEFUL = (
    "table inet admin { chain input { type filter hook input priority 0; ct state new accept; }; }"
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
    assert_well_but_for_stranded_locks(lab.daemon.refresh())
    scenario.write(*v4)
    lab.network.add_second()
    for volume, subnet in zip(v4, ("main", "other", "second")):
        scenario.move(volume, subnet=subnet)
    for volume in v4:
        scenario.arrived(volume)
    assert sorted(tables(lab)) == ["table ip guestinit", "table ip6 guestinit"]
    scenario.verify()


def redirected_version_3_volumes(lab, scenario):
    """One on IPv4 and one on IPv6, by subnet."""
    lab.configure('strategy = "redirect"')
    return {
        subnet: scenario.add(subnet, "vers=3", lab.server(subnet=subnet).export())
        for subnet in ("main", "ipv6")
    }


def kernels_connections(server, address):
    """As the server sees them."""
    return server.run(f"ss -Htn state established src [{address}]:2049 and dport ge :665").stdout


def track_backwards(lab, address):
    """Has conntrack begin anew, and hear the server first."""
    family = f"-f ipv{6 if ':' in address else 4} -p tcp"
    ours = f"{'ip6' if ':' in address else 'ip'} daddr {address} tcp sport 665-1023"
    chain = f"chain output {{ type filter hook output priority raw; {ours} notrack; }}"
    lab.run(["nft", f"table inet deaf {{ {chain}; }}"])
    lab.run(f"conntrack -D {family} --orig-dst {address} --dport 2049", check=False)
    listing = f"conntrack -L {family} --orig-src {address} --sport 2049"
    lab.wait_until(lambda: lab.run(listing).stdout, "the server to speak")
    lab.run("nft delete table inet deaf")


@pytest.mark.core
def test_a_connection_that_is_tracked_backwards_leaves_the_old_address(lab, scenario):
    """Version 3 connects again from the same port, and so meets that record."""
    lab.run(["nft", STATEFUL])
    volumes = redirected_version_3_volumes(lab, scenario)
    scenario.start(writers=False)
    scenario.write(pause=0)
    for subnet, volume in volumes.items():
        old = volume.server.address
        track_backwards(lab, old)
        scenario.announce(volume, volume.server.add_address(subnet=subnet))
        lab.daemon.refresh()
        scenario.arrived(volume)
        volume.writer.wait_for_progress()
        assert not kernels_connections(volume.server, old)
        volume.server.remove_address(old)
    scenario.verify()


def outlive_the_lock_managers_connection(lab, address, backwards):
    """Leaves conntrack with an entry for it, as if it had missed the connection's end."""
    chosen = f"state established dst [{address}] and sport ge :665 and dport ne :2049"
    (connection,) = lab.run(f"ss -KHtn {chosen}").stdout.splitlines()
    ends = [end.rpartition(":") for end in connection.split()[2:4]]
    (source, _, sport), (destination, _, dport) = reversed(ends) if backwards else ends
    flow = f"-s {source.strip('[]')} -d {destination.strip('[]')} --sport {sport} --dport {dport}"
    lab.run(f"conntrack -I -p tcp {flow} --state ESTABLISHED -u SEEN_REPLY -t 300")


def test_an_entry_that_has_outlived_its_connection_does_not_hang_the_next_lock(lab, scenario):
    """The kernel connects to the lock manager again from the same port."""
    volumes = redirected_version_3_volumes(lab, scenario)
    scenario.start()
    for subnet, volume in volumes.items():
        outlive_the_lock_managers_connection(lab, volume.server.address, subnet == "ipv6")
        scenario.move(volume, subnet=subnet)
    for volume in volumes.values():
        scenario.arrived(volume)
    scenario.verify()


def lose_goodbyes(lab, address):
    """The server hears calls, but no bare acknowledgement and no reset, so it keeps its end of a
    connection that has ended, and goes on sending the last reply."""
    ip, shortest_syn = ("ip6", 80) if ":" in address else ("ip", 60)
    lab.run(
        [
            "nft",
            "table inet lossy { chain leaving { type filter hook postrouting priority 200; "
            f"{ip} daddr {address} tcp sport 665-1023 tcp dport 2049 "
            f"meta length < {shortest_syn} drop; }}; }}",
        ]
    )


@pytest.mark.core
def test_a_mount_goes_back_to_a_server_that_missed_the_end_of_its_connection(lab, scenario):
    """Version 3 comes back from the same port, where conntrack may have heard the server first."""
    lab.run(["nft", STATEFUL])
    volumes = redirected_version_3_volumes(lab, scenario)
    scenario.start(writers=False)
    for subnet, volume in volumes.items():
        volume.writer = lab.writer(volume.mountpoint, pause=0, lock=False)
        old, new = volume.server.address, volume.server.add_address(subnet=subnet)
        lose_goodbyes(lab, old)
        scenario.announce(volume, new)
        lab.daemon.refresh()
        scenario.arrived(volume, new)
        assert kernels_connections(volume.server, old)
        lab.run("nft delete table inet lossy")

        scenario.announce(volume, old)
        lab.daemon.refresh()
        scenario.arrived(volume, old)
        lab.wait_until(lambda: tables(lab) == ["table inet admin"], "the redirect to go")
        volume.server.remove_address(new)
        volume.writer.wait_for_progress(timeout=20)
        volume.writer.verify(volume.export)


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
    report = json.loads(lab.guestinit("refresh", "--json").stdout)
    assert_well_but_for_stranded_locks(report)
    assert report["volumes"][0]["ready"]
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
