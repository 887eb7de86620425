"""The mounts that others have made. `guest.harm` would show one that was unmounted."""

import pytest

from guestinit.config import FollowSettings
from guestinit.errors import ConfigError
from guestinit.model import DETACHED
from guestinit.nfs.server import Server
from tests.agent.world import Kernel

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
NAME = "files.test"


@pytest.fixture
def host(guest):
    guest.config = guest.config._replace(follow=FollowSettings(enabled=True))
    guest.serve("data", A)
    guest.names[NAME] = A
    return guest


def mounted(guest, path="/mnt/data", host=NAME, export="/data"):
    mount = guest.attach(path, A, export)
    mount.host, mount.busy = host, True
    return mount


def names(guest):
    return [volume["name"] for volume in guest.status()["volumes"]]


@pytest.mark.parametrize("is_planned", [False, True])
def test_it_is_followed_and_never_mounted_sealed_or_unmounted(host, is_planned):
    mount = mounted(host)
    assert host.run() == []
    assert host.status("mnt-data")["followed"] and host.status("mnt-data")["ready"]
    host.move_server(A, B, keeps_old=is_planned)
    assert host.run() == ["move"] and mount.client.address == B
    assert {("mnt-data", "followed"), ("mnt-data", "moved")} <= {*host.events()}

    host.mounts.remove(mount)
    assert host.run(120) == [] and names(host) == []
    assert "seal" not in host.steps


def test_it_is_not_ready_until_its_server_has_answered(host):
    mounted(host)
    del host.servers[A]
    seen = set()
    while host.turn():
        seen |= {(volume["state"], volume["ready"]) for volume in host.status()["volumes"]}
    assert seen == {("mounted", False), ("unreachable", False)}


def test_with_the_setting_off_nothing_is_touched(guest):
    guest.serve("data", A)
    guest.names[NAME] = A
    mount = mounted(guest)
    guest.run()
    guest.move_server(A, B)
    assert guest.run() == [] and names(guest) == []
    guest.move_server(B, A)
    guest.reconfigure(follow=FollowSettings(enabled=True))
    guest.run()
    guest.move_server(A, B)
    assert guest.run() == ["move"] and mount.client.address == B


def test_another_volume_at_the_new_address_is_refused_and_the_mount_is_fenced(host):
    mount = mounted(host)
    host.run()
    del host.servers[A]
    host.serve("stranger", B)
    host.names[NAME] = B
    assert host.run() == [] and mount.client.address == A and host.fenced == {A}
    assert "guestinit remount" not in host.status("mnt-data")["reason"]


def test_one_that_was_made_by_address_needs_a_name(host):
    mount = mounted(host, host=A)
    host.run()
    assert names(host) == []
    host.reconfigure(follow=FollowSettings(True, names={A: NAME}))
    host.run()
    for old, new in [(A, B), (B, C)]:
        host.move_server(old, new)
        assert host.run() == ["move"] and mount.client.address == new


@pytest.mark.parametrize("pattern", ["/mnt/data", "/mnt", "/mnt/d*", "*/data"])
def test_an_excluded_one_is_left_out(host, pattern):
    host.config = host.config._replace(follow=FollowSettings(True, (pattern,)))
    mounted(host), mounted(host, "/srv/kept")
    host.run()
    assert names(host) == ["srv-kept"]


def test_a_volume_of_ours_is_not_followed_twice(host):
    host.want("data", A)
    assert host.run() == ["mount"]
    assert names(host) == ["data"] and not host.status("data")["followed"]


def test_paths_that_would_share_a_name_do_not(host):
    for path in ("/mnt/a-b", "/mnt/a/b", "/mnt/a b", "/mnt/\u00e9"):
        mounted(host, path)
    host.run()
    assert len({*names(host)}) == 4 and "mnt-a-b" in names(host)


def test_its_owner_must_do_any_remount(host):
    host.moves_live = False
    mounted(host).busy = False
    host.run()
    assert "for its owner to do" in host.status("mnt-data")["unprotected"]
    with pytest.raises(ConfigError, match="only followed"):
        host.command("remount", volume="mnt-data", force=True)
    host.move_server(A, B)
    assert host.run(120) == []


def test_probes_grow_with_the_servers_and_every_mount_is_proven_before_a_move(host, monkeypatch):
    asked, answer = [], Server.answer

    def counted(self, question, *rest):
        asked.append(question)
        return answer(self, question, *rest)

    def probes():
        host.run()
        asked.clear()
        host.run(300)
        return len(asked)

    monkeypatch.setattr(Server, "answer", counted)
    first = mounted(host)
    alone = probes()
    for number in range(2, 41):
        host.serve(f"v{number}", A, f"/v{number}", number)
        mounted(host, f"/mnt/v{number}", export=f"/v{number}")
    host.run(60)
    assert 0 < probes() <= alone + 1

    host.move_server(A, B)
    assert host.run() == ["move"] and first.client.address == B
    assert len({question.export for question in asked if question.address == B}) == 40


def test_one_line_serves_the_mounts_of_every_address_that_its_name_goes_on_to_have(host):
    host.config = host.config._replace(follow=FollowSettings(True, names={"192.0.2.1": NAME}))
    host.serve("stranger", "192.0.2.99")
    host.attach("/mnt/unrelated", "192.0.2.99", "/data")
    for old, new in [(A, B), (B, C)]:
        mount = host.attach("/mnt/data", old, "/data")
        host.run(60)
        assert names(host) == ["mnt-data"]
        host.kill()  # so that only the note can tell what the name gave
        host.move_server(old, new)
        assert host.run() == ["move"] and mount.client.address == new
        host.mounts.remove(mount)
        host.run(60)

    host.serve("heir", A)
    host.attach("/mnt/heir", A, "/data")
    host.run(60)
    assert names(host) == []


@pytest.mark.parametrize("is_older", [False, True])
def test_a_detached_mount_is_held_to_the_kernels_times(host, is_older, monkeypatch):
    monkeypatch.setattr(Kernel, "tally", lambda *_: None)
    mount = mounted(host, f"{DETACHED}0:50/mnt/data")
    host.run()
    host.kill()
    copy = mount.disk.snapshot()
    mount.disk.touch("file")
    cached = mount.disk.kernel("file")
    mount.cached = cached._replace(witnesses=(cached.witnesses[0]._replace(is_outdated=False),))
    del host.servers[A]
    host.servers[B], host.names[NAME] = {"/data": copy if is_older else mount.disk}, B
    assert host.run() == ([] if is_older else ["move"])
    assert host.status("mnt-data")["cause"] == ("older-copy" if is_older else None)


def test_a_volume_is_not_mounted_from_a_copy_that_its_detached_mount_refuses(guest):
    disk = guest.serve("data", A)
    guest.want("data", A)
    guest.run()
    guest.kill()
    (mount,), copy = guest.mounts, disk.snapshot()
    disk.touch("file")
    mount.path, mount.cached = DETACHED + mount.device + mount.path, disk.kernel("file")
    del guest.servers[A]
    guest.servers[B], guest.names["data"], guest.names["data.test"] = {"/data": copy}, B, B
    assert guest.run() == [] and guest.status("data")["cause"] == "older-copy"
