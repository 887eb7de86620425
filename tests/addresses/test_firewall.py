"""The firewall's owner, against real nftables and routes. Port 7 stands for NFS."""

import select
import socket
import struct
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from guestinit.errors import GuestinitError
from guestinit.linux import conntrack
from guestinit.linux.firewall import nft, owner, redirects
from guestinit.linux.firewall.holds import Hold
from guestinit.linux.firewall.owner import Firewall
from guestinit.linux.firewall.redirects import Rule, State
from guestinit.linux.redirect import Redirector
from guestinit.model import KERNEL_PORTS, PROBE_PORTS, Fence, Forward, Mount
from guestinit.nfs import ports
from guestinit.runtime import routes
from guestinit.runtime.store import Store

PORTS = frozenset({7})
OLD, NEW, NEXT = "192.0.2.1", "192.0.2.2", "192.0.2.3"
STATEFUL = "table inet admin { chain input { type filter hook input priority 0; ct state new; }; }"
LOSES_RESETS = (
    "table inet lossy { chain output { type filter hook output priority -300; "
    "tcp flags rst drop; }; }"
)


@pytest.fixture
def start(guest, tmp_path):
    """Makes a Firewall, as each new process does."""
    link = tmp_path / "sys/class/net/eth0"
    for folder in (link, tmp_path / "sys/module/nf_tables", tmp_path / "sys/module/nft_nat"):
        folder.mkdir(parents=True)
    (link / "type").write_text("1")
    (link / "address").write_text(guest.link()["address"])
    (tmp_path / "proc").symlink_to("/proc/thread-self")
    with guest.entered():
        if subprocess.run(
            ["nft", "--check", redirects.render("ip", {OLD: Rule(NEW, PORTS)})]
        ).returncode:
            pytest.skip("this kernel cannot translate addresses")
        yield lambda: Firewall(tmp_path, Store(tmp_path / "run", "boot"))


def run_nft(script):
    return nft.run("nft failed", script)


def point(firewall, targets):
    rules = {old: Rule(new, PORTS) for old, new in targets.items()}
    firewall.apply(lambda wanted: wanted._replace(redirects=rules))
    firewall.route()


def restore(firewall):
    firewall.apply(lambda wanted: wanted)


@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), ("2001:db8::1", "2001:db8::2")])
def test_a_flush_leads_nowhere_until_the_redirect_is_put_back(switch, guest, peer, start, old, new):
    server, before = switch.host(f"{NEW}/24", "2001:db8::2/64"), guest.snapshot()
    point(firewall := start(), {old: new})
    assert guest.reaches(old) and server.has_caller() and not peer.has_caller()

    run_nft("flush ruleset")
    assert guest.misses(old)
    for process in (firewall, start()):
        assert process.redirects() == {old: Rule(new, PORTS, State.DISTURBED)}
    restore(firewall)
    assert guest.reaches(old) and not peer.has_caller()

    point(start(), {})
    assert guest.reaches(old) and peer.has_caller()
    assert (guest.snapshot(), run_nft("list ruleset")) == (before, "")
    assert guest.ip("neighbour show nud permanent") == ""


def test_an_old_copy_of_the_ruleset_is_corrected(start):
    point(firewall := start(), {OLD: NEW, "192.0.2.8": NEW})
    saved = run_nft("list ruleset")
    point(firewall, {OLD: NEXT})
    run_nft(f"flush ruleset\n{saved}")
    assert firewall.redirects() == {
        OLD: Rule(NEXT, PORTS, State.DISTURBED),
        "192.0.2.8": Rule("192.0.2.8", PORTS, State.DISTURBED),
    }
    restore(firewall)
    assert f"to {NEW}" not in run_nft("list ruleset")


def test_an_earlier_releases_redirects_are_taken_over_as_they_stand(start):
    rules = {OLD: Rule(NEW, PORTS), NEXT: Rule(NEW, frozenset({1, 2}), State.UNCONFIRMED)}
    run_nft(redirects.render("ip", rules))
    handles = nft.listing("tables", "table")
    restore(firewall := start())
    assert (firewall.redirects(), nft.listing("tables", "table")) == (rules, handles)


def test_a_reload_just_after_our_own_write_is_noticed(start, monkeypatch):
    firewall, write = start(), nft.run

    def write_and_flush(failure, script, *options):
        output = write(failure, script, *options)
        if not options:
            write(failure, "flush ruleset")
        return output

    monkeypatch.setattr(nft, "run", write_and_flush)
    point(firewall, {OLD: NEW})
    assert firewall.redirects()[OLD].state is State.DISTURBED


def test_a_mount_may_be_redirected_to_anothers_dead_end(switch, guest, peer, start):
    server = switch.host(f"{NEW}/24")
    point(start(), {OLD: NEW, NEW: OLD})
    assert guest.reaches(OLD) and server.has_caller() and not peer.has_caller()
    assert guest.reaches(NEW) and peer.has_caller()


@pytest.mark.parametrize(
    ("old", "service", "pod"),
    [(OLD, NEXT, NEW), ("2001:db8::1", "2001:db8::3", "2001:db8::2")],
)
def test_a_target_that_the_host_translates_is_reached(
    switch, guest, peer, start, old, service, pod
):
    server, ip = switch.host(f"{NEW}/24", "2001:db8::2/64"), nft.family(old)
    run_nft(
        f"table {ip} services {{ chain output {{ type nat hook output priority -100; "
        f"{ip} daddr {service} tcp dport 7 dnat to {pod}; }}; }}"
    )
    assert guest.reaches(service, source_port=PROBE_PORTS[0])
    point(start(), {old: service})
    assert guest.reaches(old, source_port=KERNEL_PORTS[0]) and not peer.has_caller()
    assert server.has_caller()

    conntrack.forget(old, service, {(old, 7)})
    assert [entry.reached for entry in conntrack.entries(old)] == [pod]
    conntrack.forget(old, old, {(old, 7)})
    assert not [*conntrack.entries(old)]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_more_ports_for_the_kernel_are_redirected_too(
    switch, guest, peer, start, monkeypatch, is_restarted
):
    server = switch.host(f"{NEW}/24")
    point(firewall := start(), {OLD: NEW})
    monkeypatch.setattr(ports, "_kernels", range(300, 1024))
    (start() if is_restarted else firewall).fence((), ())
    assert guest.reaches(OLD, source_port=PROBE_PORTS[1]) and server.has_caller()
    run_nft("flush ruleset")
    assert guest.misses(OLD, PROBE_PORTS[2]) and not peer.has_caller()
    assert guest.reaches(OLD, source_port=ports.probe_ports()[1])


def forward(firewall, old, target, in_use=set):
    Redirector(firewall).forward({old: Forward(target, frozenset({2049, 7}))}, in_use)
    return firewall.forwards()


def hearer_of(guest, hosts, address, program):
    """Which of these hosts gets a call to this program over UDP."""
    with ExitStack() as stack:
        ears = []
        for host in hosts:
            with host.entered():
                ears.append(stack.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)))
            ears[-1].bind(("", 900))
        mouth = stack.enter_context(socket.socket(routes.family(address), socket.SOCK_DGRAM))
        mouth.sendto(struct.pack(">6I", 1, 0, 2, program, 3, 0), (address, 900))
        (ear,) = select.select(ears, [], [], 20)[0]
        return hosts[ears.index(ear)]


@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), ("2001:db8::1", "2001:db8::2")])
def test_a_forward_takes_the_nfs_services_and_nothing_else(switch, guest, peer, start, old, new):
    server, before = switch.host(f"{NEW}/24", "2001:db8::2/64"), guest.snapshot()
    peer.serve(22)
    assert forward(start(), old, new) == {old: new}
    start().let_go()
    Redirector(start()).keep_only(())
    run_nft(f"flush ruleset\n{run_nft('list ruleset')}")

    assert guest.reaches(old) and server.has_caller() and not peer.has_caller()
    assert guest.connect(old, 22).recv(64) and peer.has_caller()
    hearers = [hearer_of(guest, [peer, server], old, n) for n in (100000, 100005, 100004, 0)]
    assert hearers == [server, server, peer, peer]

    Redirector(start()).forward({}, set)
    assert (guest.snapshot(), run_nft("list ruleset")) == (before, "")


def test_a_forward_with_nowhere_to_go_reaches_nobody(guest, peer, start):
    peer.serve(2049)
    assert forward(start(), OLD, "") == {OLD: ""}
    with pytest.raises(socket.timeout):
        guest.connect(OLD, 2049, timeout=0.3)
    assert forward(start(), OLD, OLD) == {OLD: OLD}
    assert guest.connect(OLD, 2049).recv(64) and run_nft("list ruleset") == ""


@pytest.mark.parametrize("first", [OLD, NEW])
def test_a_forward_never_takes_a_mount_along(start, first):
    forward(firewall := start(), OLD, first)
    assert forward(firewall, OLD, NEXT, lambda: {OLD}) == {OLD: first}
    looks = iter([set(), {OLD}])  # it is made while nft runs
    assert forward(firewall, OLD, NEXT, looks.__next__) == {OLD: first}
    assert NEXT not in run_nft("list ruleset")

    Redirector(firewall).forward({}, lambda: {OLD})
    assert firewall.forwards() == {} and (OLD in firewall.redirects()) == (first == NEW)


def test_a_dead_end_that_could_not_be_removed_goes_at_the_next_renewal(guest, peer, start):
    def fail(*_):
        raise GuestinitError("ip did not finish")

    firewall = start()
    firewall.fence([Fence(OLD, 7, True, has_stranger=True)], ())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner.deadends, "keep", fail)
        firewall.fence([Fence(OLD, 7, False)], [OLD])
    assert guest.misses(OLD, KERNEL_PORTS[0])
    firewall.fence([Fence(OLD, 7, False)], ())
    assert guest.reaches(OLD, source_port=KERNEL_PORTS[1])


def test_a_stranger_stays_fenced_through_a_flush_until_the_daemon_ends(guest, peer, start):
    firewall, before = start(), guest.snapshot()
    firewall.fence([Fence(OLD, 7, True, has_stranger=True)], ())
    assert guest.reaches(OLD) and guest.misses(OLD, KERNEL_PORTS[0])
    run_nft("flush ruleset")
    assert guest.misses(OLD, KERNEL_PORTS[1])
    restore(firewall)
    assert guest.reaches(OLD) and guest.misses(OLD, KERNEL_PORTS[2])

    firewall.let_go()
    assert guest.snapshot() == before
    assert [table["name"] for table in nft.listing("tables", "table")] == ["guestinit_fence"]
    start().fence((), ())
    assert guest.reaches(OLD, source_port=KERNEL_PORTS[3])


def test_so_does_an_address_that_has_been_silent_for_long(guest, peer, start, monkeypatch):
    def fence_at(now, is_closed):
        monkeypatch.setattr(owner, "time", SimpleNamespace(monotonic=lambda: now))
        firewall.fence([Fence(OLD, 7, is_closed)], ())

    firewall, before = start(), guest.snapshot()
    for now in (0, 4):
        fence_at(now, True)
    assert guest.snapshot() == before
    fence_at(6, True)
    assert guest.reaches(OLD)
    run_nft("flush ruleset")
    assert guest.misses(OLD, KERNEL_PORTS[0]) and guest.reaches(OLD, source_port=PROBE_PORTS[0])

    fence_at(7, False)
    assert guest.reaches(OLD, source_port=KERNEL_PORTS[1])
    fence_at(8, True)
    assert guest.snapshot() == before


def test_a_hold_ends_with_the_daemon_or_with_its_successors_first_change(start):
    hold = Hold([Mount("/mnt", "/data", OLD, "0:50", port=7)], 30)
    for end in (Firewall.let_go, lambda _: restore(start())):
        with (firewall := start()).holding("locks", hold):
            assert "guestinit_locks" in run_nft("list tables")
            end(firewall)
            assert run_nft("list tables") == ""


def test_redirects_that_cannot_be_listed_are_neither_forgotten_nor_overwritten(start, monkeypatch):
    def fail(*_):
        raise GuestinitError("out of memory")

    run_nft(redirects.render("ip", {OLD: Rule(NEW, PORTS)}))
    firewall = start()
    with monkeypatch.context() as patch, pytest.raises(GuestinitError, match="out of memory"):
        patch.setattr(nft, "listing", fail)
        firewall.redirects()
    assert firewall.redirects() == {OLD: Rule(NEW, PORTS)}

    run_nft("add chain ip guestinit other")
    monkeypatch.setattr(nft, "listing", fail)
    with pytest.raises(GuestinitError, match="out of memory"):
        point(firewall, {NEXT: NEW})
    assert firewall.redirects() == {OLD: Rule(NEW, PORTS)}
    assert NEXT not in run_nft("list ruleset")


def test_a_change_that_nft_refuses_is_not_tried_again_with_the_next(start):
    firewall = start()
    with pytest.raises(GuestinitError, match="refused"):
        firewall.fence([Fence(OLD, 70000, True)], ())
    point(firewall, {OLD: NEW})
    assert start().redirects() == {OLD: Rule(NEW, PORTS)}


@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), ("2001:db8::1", "2001:db8::2")])
def test_a_port_that_is_used_again_follows_a_redirect_once_its_entry_is_deleted(
    switch, guest, peer, start, old, new
):
    def tracked():
        return {entry.source[1]: entry for entry in conntrack.entries(old)}

    server, kernels, probes = switch.host(f"{NEW}/24", "2001:db8::2/64"), 700, PROBE_PORTS[0]
    run_nft(STATEFUL)
    with socket.socket(routes.family(old), socket.SOCK_DGRAM) as datagrams:
        datagrams.sendto(b"", (old, 7))
    guest.connect(old, source_port=probes)
    run_nft(LOSES_RESETS)
    with guest.connect(old, source_port=kernels) as connection:
        connection.recv(64)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stale = tracked()[kernels]
    assert (stale.destination, stale.reached, len(tracked())) == ((old, 7), old, 2)

    point(start(), {old: new})
    assert guest.misses(old, kernels)
    conntrack.forget(old, new, {(old, 7)})
    assert tracked().keys() == {probes}
    assert guest.reaches(old, source_port=kernels) and server.has_caller()

    conntrack.delete(stale)  # which has gone, and is not taken for its successor
    conntrack.forget(old, new, {(old, 7)})
    assert {port: entry.reached for port, entry in tracked().items()} == {probes: old, kernels: new}


def test_an_entry_whose_server_spoke_first_is_deleted_too(guest, peer, start):
    run_nft(STATEFUL)
    guest.serve(KERNEL_PORTS[0])
    peer.connect("192.0.2.50", KERNEL_PORTS[0], source_port=4045)
    peer.connect("192.0.2.50", source_port=4046)
    assert len([*conntrack.entries(OLD)]) == 2
    conntrack.forget(OLD, NEW, {(OLD, 2049)})
    assert [entry.source for entry in conntrack.entries(OLD)] == [(OLD, 4046)]
