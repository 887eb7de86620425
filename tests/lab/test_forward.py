"""`[follow.forward]`: mounts of an address that a stranger has go to wherever a name is."""

import json
from types import SimpleNamespace

import pytest

from tests.lab.strangers import assert_unvisited, stranger_for

NAME = "nas.example.test"
# By default mount.nfs calls mountd over UDP, and with `proto=tcp` over TCP.
KINDS = {"v3": "vers=3", "v3tcp": "vers=3,proto=tcp", "v4.2": "vers=4.2"}


@pytest.fixture
def site(lab):
    export = lab.server().export()
    stranger = stranger_for(lab, [SimpleNamespace(export=export)])
    old = stranger.server.address
    lab.dns.set(NAME, export.server.address)
    lab.configure(f'[follow.forward]\n"{old}" = "{NAME}"\n')
    return SimpleNamespace(export=export, server=export.server, stranger=stranger, old=old)


def wait_for_forward(lab, target, cause=None):
    def found():
        forwards = (lab.daemon.published() or {}).get("forwards", [])
        return [(forward["target"], forward["cause"]) for forward in forwards]

    lab.wait_until(lambda: found() == [(target, cause)], found)


def mount_each(lab, export, old, kinds=KINDS, folder="/mnt"):
    """And sees that each leads to that export."""
    for kind in kinds:
        lab.mount(export.at(old), f"{folder}/{kind}", f"{KINDS[kind]},retry=0")
        lab.run(f"mkdir {folder}/{kind}/{(proof := f'{kind}-{lab.now()}')}")
        assert proof in export.listdir()


def assert_nothing_is_left(lab):
    assert "dnat" not in lab.run("nft list ruleset").stdout
    assert "192.0.0.8" not in lab.run("ip route show table all; ip neighbour").stdout


@pytest.mark.core
def test_mounts_go_to_the_name_before_during_and_after_a_move(lab, site):
    export, server, old = site.export, site.server, site.old
    more, first = server.export("/exports/more"), server.address
    lab.daemon.start()
    wait_for_forward(lab, first)
    mount_each(lab, export, old)
    writers = [lab.writer(f"/mnt/{k}", name=k, pause=0.3, lock=k != "v3") for k in ("v3", "v4.2")]
    for kind in KINDS:
        lab.wait_for(f"mnt-{kind}", address=first, ready=True)

    twin = lab.server().export(fsid=export.fsid)
    lab.dns.set(NAME, twin.server.address)
    report = lab.daemon.refresh()
    assert {(v["address"], v["state"]) for v in report["volumes"]} == {(first, "blocked")}
    assert report["forwards"][0]["target"] == first

    lab.dns.set(NAME, second := server.move())
    for kind in KINDS:
        lab.wait_for(f"mnt-{kind}", address=second, redirected_from=old)
    mount_each(lab, more, old, folder="/srv")
    assert not export.rival_can_lock("v4.2")
    for writer in writers:
        writer.wait_for_progress()
        writer.verify(export)

    lab.run("umount /mnt/* /srv/*")
    lab.dns.set(NAME, twin.server.address)
    lab.daemon.refresh()
    wait_for_forward(lab, twin.server.address)
    lab.run("nft flush ruleset")
    lab.wait_until(lambda: "guestinit_forward" in lab.run("nft list tables").stdout)
    lab.daemon.stop()
    assert f"{old} stays forwarded" in lab.daemon.log()
    mount_each(lab, twin, old)
    lab.run("umount /mnt/*")
    lab.guestinit("clean", check=True)
    assert_nothing_is_left(lab)
    assert_unvisited(site.stranger)


@pytest.mark.reboots
def test_fstabs_mounts_are_forwarded_at_boot(lab, site):
    lines = [f"{site.export.at(site.old)} /mnt/{k} nfs {o},retry=0\n" for k, o in KINDS.items()]
    lab.write("/etc/fstab", "".join(lines))
    site.export.write("mark", "ours")
    lab.reboot()
    assert [lab.read(f"/mnt/{kind}/mark") for kind in KINDS] == ["ours"] * len(KINDS)
    assert "ordering cycle" not in lab.daemon.journal("-b")
    wait_for_forward(lab, site.server.address)


@pytest.mark.slow
def test_a_line_is_added_under_mounts_and_removed_under_them(lab):
    export = lab.server().export()
    server, old = export.server, export.server.address
    mount_each(lab, export, old, ["v3"])
    writer = lab.writer("/mnt/v3", pause=0.3, lock=False)
    lab.dns.set(NAME, old)
    lab.configure(f'[follow.forward]\n"{old}" = "{NAME}"\n')
    lab.daemon.start()
    wait_for_forward(lab, old)
    lab.wait_for("mnt-v3", ready=True)
    assert "dnat" not in lab.run("nft list ruleset").stdout

    lab.dns.set(NAME, new := server.move())
    lab.wait_for("mnt-v3", address=new, redirected_from=old)
    stranger = lab.server(address=old).export()
    mount_each(lab, export, old, ["v3tcp", "v4.2"])
    checks = json.loads(lab.guestinit("doctor", "--json").stdout)["checks"]
    assert [c for c in checks if not c["ok"] or c["warning"]] == []

    lab.configure("")
    assert lab.daemon.refresh()["forwards"] == []
    writer.wait_for_progress()
    with pytest.raises(Exception, match="Remote address changed"):
        lab.mount(stranger.source, "/srv/stranger", "vers=4.2,retry=0")
    writer.verify(export)
    lab.run("umount -i /mnt/*")
    lab.wait_until(lambda: "192.0.0.8" not in lab.run("ip route show table all").stdout)
    assert_nothing_is_left(lab)
    mount_each(lab, stranger, old, ["v4.2"])


@pytest.mark.slow
def test_a_line_is_added_after_a_rescue_and_its_server_goes_to_another_node(lab):
    export = lab.server().export()
    old = export.server.address
    mount_each(lab, export, old, ["v3"])
    writer = lab.writer("/mnt/v3", pause=0.3, lock=False)
    lab.dns.set(NAME, first := export.server.move())
    lab.guestinit("move", old, NAME, check=True)
    lab.configure(f'[follow.forward]\n"{old}" = "{NAME}"\n')
    lab.daemon.start()
    wait_for_forward(lab, first)
    mount_each(lab, export, old, ["v3tcp", "v4.2"])
    for kind in KINDS:
        lab.wait_for(f"mnt-{kind}", ready=True)

    node = lab.server().serve(export)
    lab.dns.set(NAME, node.server.address)
    lab.daemon.refresh()
    for kind in KINDS:
        lab.wait_for(f"mnt-{kind}", address=node.server.address)
    wait_for_forward(lab, node.server.address)
    export.server.remove_address()
    mount_each(lab, node, old, folder="/srv")
    as_docker_does = f"mount --mkdir -i -t nfs -o vers=3,nolock,addr={old} :{export.path}"
    lab.run(f"{as_docker_does} /media/docker; mkdir /media/docker/made")
    assert "made" in node.listdir()
    writer.wait_for_progress()
    writer.verify(node)


@pytest.mark.slow
def test_a_mount_waits_while_the_name_has_no_address(lab, site):
    lab.dns.remove(NAME)
    lab.daemon.start()
    wait_for_forward(lab, None, "no-address")
    mount = f"mount --mkdir -t nfs -o vers=4.2 {site.export.at(site.old)} /mnt/data"
    mounting = lab.spawn(mount)
    lab.wait_until(lambda: site.old in lab.run("ss -Htn state syn-sent").stdout)
    assert lab.guestinit("status").returncode == 3

    lab.dns.set(NAME, site.server.address)
    lab.daemon.refresh()
    mounting.wait()
    lab.run("mkdir /mnt/data/made")
    assert site.export.listdir() == ["made"]
    assert_unvisited(site.stranger)


@pytest.mark.slow
def test_ipv6(lab):
    export = lab.server(subnet="ipv6").export()
    old = lab.network.fresh_address("ipv6")
    lab.dns.set(NAME, export.server.address)
    lab.configure(f'[follow.forward]\n"{old}" = "{NAME}"\n')
    lab.guestinit("boot", "--forwards", check=True)
    mount_each(lab, export, old, ["v3", "v4.2"])
