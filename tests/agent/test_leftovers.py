"""A mount whose folder or export has gone, on the connection of one that is well."""

import pytest

from guestinit.config import FollowSettings
from guestinit.runtime import routes

A, B = "192.0.2.10", "192.0.2.11"
NAME = "files.test"


@pytest.fixture
def live(guest):
    """Beside /mnt/a, which is /top/a and would be the first to be asked about."""
    guest.config = guest.config._replace(follow=FollowSettings(enabled=True))
    guest.names[NAME] = A
    for number, export in enumerate(("/top/a", "/top/live", "/top"), 1):
        guest.serve(export, A, export, number)
    for name in ("a", "live"):
        mount = guest.attach(f"/mnt/{name}", A, f"/top/{name}")
        mount.host, mount.busy = NAME, True
    guest.run()
    return mount


def goes(guest, live):
    """Whether it has moved, with only the dead one taken to a server that lacks it."""
    guest.run()
    has_moved, harm, guest.harm = live.client.address == B, guest.harm, []
    assert harm == ["/mnt/a was moved to another volume"] * has_moved
    assert guest.status("mnt-live")["state"] == ("mounted" if has_moved else "blocked")
    return has_moved


def restart(guest):
    guest.servers[B] = {**guest.servers[B]}


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("is_same_server", [False, True])
def test_one_that_its_own_server_had_disowned_goes_along(guest, live, is_planned, is_same_server):
    del guest.servers[A]["/top/a"], guest.servers[A]["/top"]
    guest.run()
    guest.move_server(A, B, keeps_old=is_planned)
    if not is_same_server:
        restart(guest)
    assert goes(guest, live) and guest.status("mnt-a")["state"] == "stale"


@pytest.mark.parametrize("doubt", [None, "restart", "no parent", "other disk", "other client"])
def test_one_that_was_deleted_unseen_goes_along_if_that_is_certain(guest, live, doubt, monkeypatch):
    guest.move_server(A, B)
    del guest.servers[B]["/top/a"]
    if doubt == "restart":
        restart(guest)
    elif doubt == "no parent":
        del guest.servers[B]["/top"]
    elif doubt == "other disk":
        guest.servers[B]["/top"].fsid = (8, 0)
    elif doubt == "other client":
        monkeypatch.setattr(routes, "source_for", lambda address: address)
    assert goes(guest, live) == (doubt is None)


def test_a_strangers_word_makes_no_mount_dead(guest, live):
    exports = guest.servers.pop(A)
    guest.serve("stranger", A, "/elsewhere", 9)
    guest.run()
    guest.servers[B], guest.names[NAME] = {"/top/live": exports["/top/live"]}, B
    assert not goes(guest, live)


def test_one_that_came_back_counts_again(guest, live):
    disk = guest.servers[A].pop("/top/a")
    guest.run()
    guest.servers[A]["/top/a"] = disk
    guest.run()
    guest.move_server(A, B)
    del guest.servers[B]["/top/a"], guest.servers[B]["/top"]
    assert not goes(guest, live)


def test_check_does_not_count_it(guest, live):
    del guest.servers[A]["/top/a"], guest.servers[A]["/top"]
    guest.servers[B] = guest.servers[A]
    guest.run()
    assert guest.check("mnt-live", B)["ok"] and not guest.check("mnt-a", B)["ok"]


def test_a_live_folder_stands_for_its_file_system_at_a_restarted_server(guest, live):
    guest.top("/mnt/a").device = live.device
    guest.top("/mnt/a").cached = live.cached = None
    guest.run(60)
    guest.move_server(A, B)
    del guest.servers[B]["/top/a"], guest.servers[B]["/top"]
    restart(guest)
    assert goes(guest, live)


def test_its_name_keeps_no_other_at_the_old_address(guest, live):
    guest.top("/mnt/a").host, guest.names["old.test"] = "old.test", A
    del guest.servers[A]["/top/a"]
    guest.run(60)
    guest.servers[B], guest.names[NAME] = guest.servers[A], B
    assert goes(guest, live)


def test_one_that_is_not_followed_is_asked_about_when_a_move_is_planned(guest, live):
    guest.reconfigure(follow=FollowSettings(True, exclude=("/mnt/a",)))
    del guest.servers[A]["/top/a"], guest.servers[A]["/top"]
    guest.servers[B] = guest.servers[A]
    guest.run()
    assert guest.check("mnt-live", B)["ok"]
    guest.names[NAME] = B
    assert goes(guest, live) and ("mnt-live", "blocked") not in guest.events()
