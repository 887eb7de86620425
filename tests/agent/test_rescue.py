"""`guestinit move`, on mounts of which there are no notes."""

import pytest

from guestinit.agent import loop, requests
from guestinit.agent.publish import Publisher
from guestinit.errors import GuestinitError
from guestinit.nfs import remembered
from guestinit.sources.gather import Caller
from tests.agent.world import Kernel, Nfs, use
from tests.cli.schemas import validate

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
pytestmark = pytest.mark.usefixtures("cache")


def begin(guest, old=A, new=B, same_disk=False):
    guest.run(0)
    request = {"command": "move", "timeout": 60, "old": old, "new": [new], "same_disk": same_disk}
    return requests.begin(guest.agent, request)


def move(guest, *addresses, **options):
    pending = begin(guest, *addresses, **options)
    while not pending.is_over():
        guest.run(0.1)
    outcome = validate("move", pending.answer(), exact=True)
    pending.end()
    guest.run(0)
    return outcome


def outcomes(outcome):
    return [mount["outcome"] for mount in outcome["mounts"]]


def with_our_client(monkeypatch):
    monkeypatch.setattr(Kernel, "client_name", lambda *_: b"guest")
    monkeypatch.setattr(Nfs, "has_client", lambda *_: True)


@pytest.fixture
def hung(guest):
    """A stock mount with a file open for writing. B has a copy from before its last write."""
    disk = guest.serve("data", A)
    mount = guest.attach("/mnt/data", A, "/data")
    guest.servers[B] = {"/data": disk.snapshot()}
    disk.touch("file")
    remember(mount, is_outdated=False)
    guest.servers[C] = guest.servers.pop(A)
    return mount


def remember(mount, **fields):
    kernel = mount.disk.kernel("file")
    root, file = kernel.root._replace(is_outdated=False), kernel.witnesses[0]._replace(**fields)
    mount.cached = kernel._replace(root=root, witnesses=(file,))


def test_it_is_moved_once_and_then_forgotten(guest, hung):
    assert outcomes(move(guest, A, C)) == ["moved"] and hung.client.address == C
    again = move(guest, A, C)
    assert (again["ok"], outcomes(again), guest.steps.count("after move")) == (True, ["there"], 1)
    assert guest.status()["volumes"] == [] and ("mnt-data", "moved") in guest.events()


def test_wrong_addresses_change_nothing(guest, hung):
    guest.serve("stranger", "192.0.2.20")
    tried = [(A, B), (A, "192.0.2.20"), (A, "192.0.2.21"), ("192.0.2.21", C)]
    causes = [move(guest, *addresses)["cause"] for addresses in tried]
    assert causes == ["older-copy", "another-volume", "no-answer", "not-mounted"]
    assert guest.run() == [] and hung.client.address == A


def test_a_power_cut_that_lost_uncommitted_writes_needs_a_persons_word(guest, hung):
    hung.disk.cut_power()
    assert "--same-disk" in move(guest, A, C)["next"]
    assert outcomes(move(guest, A, C, same_disk=True)) == ["moved"]


@pytest.mark.parametrize("folder", ["", "in"])
def test_that_word_does_not_excuse_an_older_folder(guest, hung, folder):
    guest.servers[B] = {"/data": hung.disk.make("in", "in/old").snapshot()}
    hung.disk.touch(folder)
    hung.cached = hung.disk.kernel()._replace(witnesses=(hung.disk.witness("in"),))
    assert move(guest, A, B, same_disk=True)["cause"] == "older-copy"


@pytest.mark.parametrize("is_outdated", [True, None])
def test_with_no_time_for_a_writer_only_the_server_that_has_our_client_will_do(
    guest, hung, monkeypatch, is_outdated
):
    remember(hung, changed=1, is_outdated=is_outdated)
    with_our_client(monkeypatch)
    guest.serve("other", B, "/other", 2)
    guest.attach("/mnt/other", B, "/other")  # which is why B has it
    assert move(guest, A, B)["cause"] == "unproven"
    guest.mounts.pop()
    assert outcomes(move(guest, A, C)) == ["moved"]


def test_a_folder_that_the_kernel_knows_to_have_changed_must_have(guest, hung):
    kernel = hung.disk.kernel()
    hung.cached = kernel._replace(root=kernel.root._replace(is_outdated=True))
    assert move(guest, A, B)["cause"] == "unproven"


def test_a_server_that_would_call_back_is_not_asked_for_a_writers_time(guest, hung, monkeypatch):
    monkeypatch.setattr(Nfs, "calls_back_for_times", lambda _: True)
    hung.disk.delegated.add("file")
    assert "cannot be seen" in move(guest, A, C)["reason"]


@pytest.mark.parametrize("path", ["in/deep", "in/deep/closed"])
def test_a_copy_that_lacks_a_change_to_something_closed_among_many(guest, hung, cache, path):
    disk = hung.disk.make("in", "in/deep", "in/deep/closed", *(f"in/{n}" for n in range(300)))
    guest.servers[B] = {"/data": disk.snapshot()}
    disk.touch(path)
    use(cache, disk, "in", "in/deep", "in/deep/closed")
    remember(hung, is_outdated=False)
    assert f"'/data/{path}' is" in move(guest, A, B)["reason"]
    assert outcomes(move(guest, A, C)) == ["moved"]


def test_a_copy_with_only_the_first_of_two_changes_that_brought_no_time_back(guest, hung, cache):
    use(cache, hung.disk.make("spool"), "spool", is_outdated=True)
    remember(hung, is_outdated=False)
    guest.servers[B] = {"/data": hung.disk.make("spool/first").snapshot()}
    hung.disk.make("spool/second")
    assert "not told when '/data/spool' last changed" in move(guest, A, B)["reason"]


def test_a_copy_whose_own_change_hides_the_one_that_it_lacks(guest, hung):
    guest.servers[B]["/data"].touch("file")
    assert "has changed there since" in move(guest, A, B)["reason"]
    hung.disk.touch("")  # another client's change, to what this guest had seen before its write
    assert move(guest, A, C)["ok"]


GAPS = {
    "unreadable": (Kernel, "recall", lambda *_: None),
    "forgotten": (Kernel, "has_forgotten", lambda _: True),
    "too large": (remembered, "_SEARCH", 0),
}


@pytest.mark.parametrize("way_out", ["the same server", "the same disk"])
@pytest.mark.parametrize("gap", GAPS)
def test_a_cache_that_is_not_compared_whole_proves_nothing(guest, hung, monkeypatch, gap, way_out):
    monkeypatch.setattr(*GAPS[gap])
    refused = move(guest, A, C)
    assert refused["cause"] == "unproven" and "--same-disk" in refused["next"]
    if way_out == "the same server":
        with_our_client(monkeypatch)
    assert move(guest, A, C, same_disk=way_out == "the same disk")["ok"]


def test_a_mount_that_changed_nothing_has_had_nothing_of_its_own_forgotten(
    guest, hung, monkeypatch
):
    monkeypatch.setattr(*GAPS["forgotten"])
    monkeypatch.setattr(Kernel, "unchanged", lambda _: ["/mnt/data"])
    assert move(guest, A, C)["ok"]


def test_none_goes_unless_all_can(guest, hung):
    guest.serve("other", A, "/other", 2)
    guest.attach("/mnt/other", A, "/other")
    del guest.servers[A]
    outcome = move(guest, A, C)
    assert (outcome["cause"], outcomes(outcome)) == ("another-volume", ["left", "left"])


def test_it_ends_with_its_command_and_two_do_not_mix(guest, hung):
    pending = begin(guest, A, "192.0.2.21")
    guest.run(1), pending.is_over(), guest.run(1)
    with pytest.raises(GuestinitError, match="another command"):
        begin(guest, A, C)
    pending.end()
    guest.move_server(C, "192.0.2.21")
    assert guest.run() == []


def test_a_listed_volume_is_moved_and_never_remounted(guest):
    guest.serve("data", A)
    guest.want("data", A, on_stale="remount")
    guest.run()
    guest.servers[C] = guest.servers.pop(A)
    guest.serve("stranger", B, number=2)
    assert move(guest, A, B)["cause"] == "another-volume"
    (mount,) = move(guest, A, C)["mounts"]
    assert (mount["outcome"], mount["origin"]) == ("moved", "local")
    assert guest.run() == [] and guest.status("data")["address"] == C


def test_with_no_daemon_nothing_else_is_mounted_or_unmounted(guest, hung):
    for name in ("dropped", "new"):
        guest.serve(name, "192.0.2.30", f"/{name}", len(name))
    guest.want("dropped", "192.0.2.30", "/dropped")
    guest.run()
    guest.kill()
    del guest.volumes["dropped"]
    guest.want("new", "192.0.2.30", "/new")
    guest.agent = loop.Agent(guest.config, guest.brand(guest.config), Caller.RESCUE)
    guest.publisher = Publisher(guest.agent, daemon=False)
    assert move(guest, A, C)["ok"]
    assert [mount.path for mount in guest.mounts] == ["/mnt/data", guest.path("dropped")]
