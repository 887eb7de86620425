"""Behind the real systemd-resolved, with a name that only one link's server knows."""

import signal

import pytest

from tests.lab.names import DNSMASQ

NAME, HOSTS = "files.corp.test", "/tmp/corp-hosts"
TTL = 3600  # so that no test can wait for the cache
STUB_RESOLV_CONF = "/run/systemd/resolve/stub-resolv.conf"


class LinkServer:
    """On the second network. Its zone names no servers, so only resolved knows whom to ask."""

    def __init__(self, lab, address):
        self.lab = lab
        host = lab.server(subnet="second")
        lab.write(HOSTS, f"{address} {NAME}\n")
        options = ["--local=/#/", f"--addn-hosts={HOSTS}", f"--local-ttl={TTL}"]
        self.address, self.process = host.address, host.namespace.spawn([*DNSMASQ, *options])
        lab.wait_until(self._readings, self.process.output)

    def set(self, address):
        before = self._readings()
        self.lab.write(HOSTS, f"{address} {NAME}\n")
        self.process.signal(signal.SIGHUP)
        self.lab.wait_until(lambda: self._readings() > before, self.process.output)

    def _readings(self):
        return self.process.output().count(f"read {HOSTS}")


@pytest.fixture
def resolved(lab):
    if not lab.exists("/usr/bin/resolvectl"):
        pytest.skip("this guest has no systemd-resolved")
    lab.network.add_second()
    lab.run(f"systemctl start systemd-resolved; resolvectl dns eth0 {lab.dns.address}")
    yield
    lab.run("resolvectl revert eth0; systemctl stop systemd-resolved")


def test_a_name_on_one_link_is_followed_past_the_cache(lab, resolved):
    export = lab.server().export()
    link = LinkServer(lab, export.server.address)
    lab.run(f"resolvectl dns eth1 {link.address}; resolvectl domain eth1 corp.test")
    lab.wait_until(lambda: "search corp.test" in lab.read(STUB_RESOLV_CONF), "the search domain")
    lab.write("/etc/resolv.conf", lab.read(STUB_RESOLV_CONF))
    lab.mount(export.at("files"), "/mnt/theirs")
    source = export.server.export("/exports/ours").at(NAME)
    lab.publish({"name": "ours", "nfsvolume": source, "mountpoint": "/mnt/ours"})
    lab.configure("follow.enabled = true")
    lab.daemon.start()
    names = ("ours", "mnt-theirs")
    for name in names:
        lab.wait_for(name, ready=True, unprotected=None)
    writer = lab.writer("/mnt/theirs", pause=0.2)

    # As Ubuntu has it, and then as Fedora does, which guestinit leaves to libc.
    for services in ("files dns", "files resolve [!UNAVAIL=return] dns"):
        lab.write("/etc/nsswitch.conf", f"passwd: files\nhosts: {services}\n")
        link.set(address := lab.network.fresh_address())
        assert address not in lab.run(f"getent ahostsv4 {NAME}").stdout, "nothing was cached"
        export.server.move(address)
        for name in names:
            lab.wait_for(name, address=address)
        writer.wait_for_progress()

    assert not export.rival_can_lock("records")
    writer.verify(export)
    assert [query for query in lab.dns.queries() if query[1] == NAME] == []
