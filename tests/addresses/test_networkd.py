"""The real systemd-networkd, with a /run and a /sys of its own."""

import contextlib
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.addresses.namespaces import Host, listed, states, until

NETWORKD = Path("/lib/systemd/systemd-networkd")
UNIT = """\
[Match]
Name=eth0
[Network]
Address=192.0.2.50/24
Address=2001:db8::50/64
Gateway=192.0.2.1
IPv6AcceptRA=no
IPv6DuplicateAddressDetection=0
"""
# It drops foreign addresses only from a link that udev has seen, so the script plays udev's part.
START = f"""
mount -t tmpfs none /run
mount -t sysfs none /sys
[ ! -d /etc/systemd ] || mount -t tmpfs none /etc/systemd
mkdir -p /run/systemd/network /run/udev/data
echo I:1 > /run/udev/data/n$(cat /sys/class/net/eth0/ifindex)
printf %s {shlex.quote(UNIT)} > /run/systemd/network/10-test.network
exec {NETWORKD}
"""


@contextlib.contextmanager
def networkd(guest):
    with guest.entered():
        process = subprocess.Popen(
            ["unshare", "--mount", "--propagation", "private", "sh", "-euc", START]
        )
    state = Path(f"/proc/{process.pid}/root/run/systemd/netif/links/{guest.link()['ifindex']}")

    def configured():
        assert process.poll() is None
        return state.exists() and "ADMIN_STATE=configured" in state.read_text()

    try:
        until(lambda: Path(f"/proc/{process.pid}/comm").read_text().startswith("systemd"))
        until(configured)
        yield
    finally:
        process.terminate()
        process.wait(30)


@pytest.mark.skipif(not NETWORKD.exists(), reason="needs systemd-networkd")
def test_addresses_are_restored_after_networkd_restarts_and_then_left_in_peace(switch, peer):
    guest = switch.plug(Host(switch.cleanup), "eth0")
    guest.serve()
    wanted = listed(
        {"address": "192.0.2.77/24", "gateway": "192.0.2.1"},
        {"address": "2001:db8::77/64", "gateway": "2001:db8::1"},
    )
    with networkd(guest):
        assert set(states(guest.reconcile(wanted)).values()) == {"attached"}
        attached = guest.snapshot()

    with networkd(guest):
        until(lambda: "192.0.2.77/24" not in guest.addresses())
        until(lambda: guest.reconcile(wanted) and guest.snapshot() == attached)
        assert peer.reaches("192.0.2.77") and peer.reaches("2001:db8::77")
        assert guest.source_towards("192.0.2.1") == "192.0.2.50"
        assert guest.reconcile(wanted).actions == ()
