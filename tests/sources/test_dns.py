import socket
import threading
import time

import pytest

from guestinit.config import Entry
from guestinit.model import Candidate
from guestinit.sources.dns import cns, resolver
from guestinit.sources.gather import Caller
from guestinit.sources.record import Archive
from tests.sources.rig import addresses, candidates, listing, names, settle, until

VM = "0f1e2d3c-4b5a-4978-8695-a4b3c2d1e0f9"
OWNER = "11111111-2222-4333-8444-555555555555"
CNS_NAME = f"{VM}.inst.{OWNER}.cns.test"


@pytest.fixture(autouse=True)
def named_volume(rig):
    rig.host.values["sdc:volumes"] = listing("nas.test:/data")


def test_every_record_is_a_candidate_in_a_stable_order(rig, dns):
    records = ["192.0.2.10", "2001:db8::1", "192.0.2.9", "192.0.2.100"]
    dns.serve("cname=nas.test,real.test", *(f"host-record=real.test,{each}" for each in records))
    for _ in range(4):
        assert addresses(rig.refresh()) == ["192.0.2.9", "192.0.2.10", "192.0.2.100", "2001:db8::1"]
    assert dns.lookups == 4


def test_a_name_may_have_only_an_ipv6_address(rig, dns):
    dns.serve("host-record=nas.test,2001:db8::1")
    assert addresses(rig.look()) == ["2001:db8::1"]


def test_a_name_that_has_only_ipv4_is_asked_for_more_when_it_changes_or_on_demand(rig, dns):
    dns.serve("host-record=nas.test,192.0.2.10")
    daemon, trouble = rig.look(Caller.DAEMON), {"data": time.monotonic()}
    until(lambda: dns.lookups >= 3, daemon, trouble)
    assert len(dns.queries("AAAA")) == 1
    dns.serve("host-record=nas.test,192.0.2.10,2001:db8::1")
    settle(daemon).demand()
    assert addresses(settle(daemon)) == ["192.0.2.10", "2001:db8::1"]
    dns.serve("host-record=nas.test,192.0.2.11,2001:db8::2")
    until(lambda: addresses(daemon) == ["192.0.2.11", "2001:db8::2"], daemon, trouble)


def test_the_ttl_binds_other_processes_but_not_trouble(rig, dns):
    dns.serve("host-record=nas.test,192.0.2.10")
    rig.look()
    daemon = rig.look(Caller.DAEMON)
    assert (dns.lookups, addresses(daemon)) == (1, ["192.0.2.10"])
    assert daemon.next_due() > time.monotonic() + 200
    dns.serve("host-record=nas.test,192.0.2.11")
    until(lambda: addresses(daemon) == ["192.0.2.11"], daemon, {"data": time.monotonic()})


def test_a_new_address_does_not_wait_for_the_disk(rig, dns, monkeypatch):
    dns.serve("host-record=nas.test,192.0.2.10")
    daemon, disk, save = rig.look(Caller.DAEMON), threading.Event(), Archive.save
    monkeypatch.setattr(Archive, "save", lambda *what: disk.wait() and save(*what))
    dns.serve("host-record=nas.test,192.0.2.11")
    until(lambda: "192.0.2.11" in addresses(daemon), daemon, {"data": time.monotonic()})
    assert daemon.busy() and addresses(rig.open()) == ["192.0.2.10"]
    disk.set()
    settle(daemon)
    assert addresses(rig.open())[0] == "192.0.2.11"


def test_a_short_name_takes_the_search_domains_in_order(rig, dns):
    (rig.folder / "resolv.conf").write_text("search refused.example none.test a.test b.test\n")
    dns.serve("host-record=nas.a.test,192.0.2.1", "host-record=nas.b.test,192.0.2.2")
    rig.host.values["sdc:volumes"] = listing("nas:/data")
    assert addresses(rig.look()) == ["192.0.2.1"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("nas", "search a.test\r\ndomain b.test.\r\n", "192.0.2.2"),
        ("nas", "\ufeffsearch . a..test\tb.test\n# search a.test\nsearch\n", "192.0.2.2"),
        ("nas.test", "search a.test\nnameserver nonsense\noptions ndots:x", "192.0.2.3"),
        ("nas.test", "search a.test\noptions rotate ndots:2\n", "192.0.2.4"),
    ],
)
def test_resolv_conf_is_read_as_libc_reads_it(rig, dns, name, text, expected):
    (rig.folder / "resolv.conf").write_bytes(text.encode())
    hosts = ["nas.a.test", "nas.b.test", "nas.test", "nas.test.a.test"]
    dns.serve(*(f"host-record={host},192.0.2.{n}" for n, host in enumerate(hosts, 1)))
    rig.host.values["sdc:volumes"] = listing(f"{name}:/data")
    assert addresses(rig.look()) == [expected]


def test_the_hosts_file_needs_no_dns(rig):
    hosts = "\ufeff# 192.0.2.1 nas.test\r\nnonsense nas.test\r\n 192.0.2.5\tother NAS.test. # x\r\n"
    (rig.folder / "hosts").write_bytes(hosts.encode())
    assert candidates(rig.look()).found == (Candidate("192.0.2.5", "hosts"),)


def test_an_outage_keeps_the_answer_across_a_reboot_and_a_denial_ends_it(rig, dns, monkeypatch):
    (rig.folder / "resolv.conf").write_text("search refused.example\n")
    dns.serve("host-record=nas.test,192.0.2.10")
    rig.look()
    dns.stop()
    rig.reboot()
    with monkeypatch.context() as patch:
        patch.setattr(resolver, "TIMEOUT", 0.2)
        sources = rig.open(Caller.BOOT)
        until(lambda: names(sources), sources)
        assert (candidates(sources).pending, addresses(sources)) == (True, [])
        assert candidates(settle(sources)).found == (Candidate("192.0.2.10", "dns", live=False),)
    assert "nas.test" in sources.report().sources["dns"].error
    dns.serve()
    assert candidates(rig.refresh()).notes == ("DNS has no address for nas.test",)
    assert addresses(rig.open()) == []


def test_a_failure_is_remembered_until_the_network_changes(rig):
    daemon = rig.look(Caller.DAEMON)
    assert "no usable DNS server" in candidates(daemon).notes[0]
    due = daemon.next_due()
    daemon.network_changed()
    assert daemon.next_due() < due
    (rig.folder / "hosts").write_text("192.0.2.5 nas.test\n")
    until(lambda: addresses(daemon) == ["192.0.2.5"], daemon)
    assert rig.fetches == 1


def test_a_silent_first_server_is_passed_over(rig, dns):
    dns.serve("host-record=nas.test,192.0.2.10")
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        rig.configure("dns", nameservers=(silent.getsockname(), *rig.config.dns.nameservers))
        assert addresses(rig.look()) == ["192.0.2.10"]


def test_silent_metadata_does_not_hold_up_dns(rig, dns):
    dns.serve("host-record=nas.test,192.0.2.10")
    fields = {"name": "own", "nfsvolume": "nas.test:/own", "mountpoint": "/mnt/own"}
    rig.configure(volumes=(Entry("local", fields),))
    rig.host.silent = True
    sources = rig.open(Caller.BOOT)
    until(lambda: addresses(sources), sources)
    assert (sources.busy(), sources.report().error) == (True, None)


def test_many_names_fit_the_budget(rig, dns):
    dns.serve("address=/many.test/192.0.2.10")
    entries = (listing(f"n{n}.many.test:/data", f"v{n}")[1:-1] for n in range(150))
    rig.host.values["sdc:volumes"] = f"[{','.join(entries)}]"
    sources = rig.look(Caller.BOOT)
    assert sum(len(sources.candidates(each).found) for each in sources.wanted().volumes) == 150


def test_names_whose_ttl_has_ended_are_looked_up_together(rig, dns, monkeypatch):
    clock, skipped = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped)
    dns.serve("address=/short.test/192.0.2.10", "host-record=long.test,192.0.2.11,3000")
    hosts = ["long.test", *(f"n{number}.short.test" for number in range(8))]
    entries = (listing(f"{host}:/data", host)[1:-1] for host in hosts)
    rig.host.values["sdc:volumes"] = f"[{','.join(entries)}]"
    daemon = rig.look(Caller.DAEMON)

    skipped = daemon.next_due() - clock() + 0.5
    settle(daemon)

    assert dns.lookups == 9 + 8
    assert daemon.next_due() > time.monotonic() + 200


def test_names_that_fell_silent_apart_come_to_be_looked_up_together(rig, dns):
    dns.serve("address=/short.test/192.0.2.10")
    entries = (listing(f"{name}.short.test:/data", name)[1:-1] for name in ("a", "b", "well"))
    rig.host.values["sdc:volumes"] = f"[{','.join(entries)}]"
    daemon, trouble = rig.look(Caller.DAEMON), {}
    for name, lookups in [("a", 3 + 1), ("b", 4 + 2), ("b", 6 + 2)]:
        trouble.setdefault(name, time.monotonic())
        until(lambda n=lookups: dns.lookups >= n and not daemon.busy(), daemon, trouble)
        assert dns.lookups == lookups


def test_a_name_that_hangs_delays_no_other(rig, dns, monkeypatch):
    monkeypatch.setattr(resolver, "TIMEOUT", 600)
    entries = (listing(f"{name}.test:/data", name)[1:-1] for name in ("nas", "slow"))
    rig.host.values["sdc:volumes"] = f"[{','.join(entries)}]"
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        upstream = f"server=/slow.test/127.0.0.1#{silent.getsockname()[1]}"
        dns.serve("host-record=nas.test,192.0.2.10", upstream)
        sources = rig.open(Caller.BOOT)
        until(lambda: names(sources) and addresses(sources), sources)
        assert sources.candidates(sources.wanted().volumes[1]).pending


def test_an_answer_too_long_for_udp_comes_whole(rig, dns):
    records = [f"192.0.2.{number}" for number in range(1, 61)]
    dns.serve(*(f"host-record=nas.test,{each}" for each in records))
    assert addresses(rig.look()) == records


@pytest.mark.parametrize("zone", [None, "cns.test", f"inst.{OWNER}.cns.test"])
def test_cns_is_found_from_the_export_path(rig, dns, zone):
    rig.configure("dns", cns_zone=zone)
    rig.host.values["sdc:volumes"] = listing(f"192.0.2.10:/zones/{VM}/data")
    rig.host.values["sdc:owner_uuid"] = OWNER
    rig.host.values["sdc:dns_domain"] = "local" if zone else f"inst.{OWNER}.cns.test"
    dns.serve(f"host-record={CNS_NAME},192.0.2.10")
    assert candidates(rig.look()).found == (Candidate("192.0.2.10", "cns"),)
    dns.serve(f"host-record={CNS_NAME},192.0.2.11")
    assert candidates(rig.refresh()).found == (
        Candidate("192.0.2.10", "sdc:volumes", live=False),
        Candidate("192.0.2.11", "cns"),
    )


def test_a_guest_with_no_dns_is_well_without_cns(rig):
    rig.host.values["sdc:volumes"] = listing(f"192.0.2.10:/zones/{VM}/data")
    rig.host.values["sdc:dns_domain"] = f"inst.{OWNER}.cns.test"
    sources = rig.look()
    assert (addresses(sources), candidates(sources).pending) == (["192.0.2.10"], False)
    assert sources.report().sources["dns"].error is None


@pytest.mark.parametrize(
    "said", ["local", "", "inst.a", "inst..x", "inst.a b.c", "inst" + ".a" * 200]
)
def test_other_domains_are_not_cns(rig, said):
    assert cns.domain(rig.config.dns, {"sdc:dns_domain": said}) is None
