"""Mounts over TLS, on exports that take nothing else."""

import pytest

from tests.lab.authority import Authority
from tests.lab.secured import Secured
from tests.lab.versions import REAL_LEASE

pytestmark = [pytest.mark.slow, pytest.mark.core]
FLUSH = "sync records.unsynced"  # or it could fill the connection, as in the last test


@pytest.fixture
def authority(lab):
    if not lab.exists("/usr/sbin/tlshd"):
        pytest.skip("this guest has no TLS for NFS")
    yield Authority(lab)
    lab.daemon.kill()
    lab.run(["timeout", "10", "umount", "-il", *lab.mounts()], check=False)


def secured(lab, authority, kinds):
    mounts = Secured(lab, "xprtsec", kinds)
    for volume in mounts.volumes:
        authority.admit(volume.server, volume.host)
    return mounts


def test_each_kind_follows_a_move_and_a_planned_one(lab, authority):
    kinds = {"3": "mtls", "4.0": "tls", "4.2": "mtls"}
    mounts = secured(lab, authority, kinds)
    mounts.start_writers(lock=True)
    assert [each["xprtsec"] for _, each in sorted(lab.mounts().items())] == [*kinds.values()]
    assert [mounts.status(volume)["unprotected"] for volume in mounts.volumes] == [None] * 3

    mounts.in_each_mount(FLUSH)
    mounts.move_all()
    mounts.each(lambda volume: volume.server.add_address())
    mounts.point_at(mounts.volumes)
    mounts.arrive_at(mounts.volumes)

    mounts.verify()


def test_another_name_and_an_older_copy_are_refused(lab, authority):
    mounts = secured(lab, authority, {"3": "tls", "4.2": "mtls"})
    mounts.start_writers()
    mounts.in_each_mount(FLUSH)
    copies = mounts.each(lambda volume, to: to.serve(volume.export.snapshot()), mounts.servers())
    misnamed = [authority.admit(copy.server, "other.example.test") for copy in copies]
    mounts.each(lambda volume: volume.writer.wait_for_progress(lab.now() + 8))

    mounts.each(lambda volume: volume.server.remove_address())
    mounts.point_at(copies)
    mounts.await_status("unreachable", "reason", "its certificate is not trusted")

    for volume, copy, tlshd in zip(mounts.volumes, copies, misnamed):
        tlshd.kill()
        authority.admit(copy.server, volume.host)
    mounts.await_refusal("older-copy", "older")

    mounts.move_all()
    mounts.verify_writers()


def test_a_full_connection_is_not_closed_where_that_would_hang_the_kernel(lab, authority):
    if [*map(int, lab.read("/proc/sys/kernel/osrelease").split(".")[:2])] >= [6, 13]:
        pytest.skip("this kernel can close it")
    mounts = secured(lab, authority, {"4.2": "tls"})
    (volume,) = mounts.volumes
    volume.server.set_up(REAL_LEASE)  # after which TCP gives up
    mounts.start_writers()
    lab.run("mkfifo /tmp/bulk")
    bulk = lab.spawn(
        f"exec dd if=/tmp/bulk of={volume.mountpoint}/bulk bs=1M iflag=fullblock oflag=direct"
    )
    lab.spawn("exec >/tmp/bulk; until [ -e /tmp/go ]; do sleep 0.1; done; head -c 8M /dev/zero")
    lab.wait_until(lambda: "bulk" in volume.export.listdir())
    volume.writer.wait_for_progress()

    # The server keeps the old address, or it could lose the connection and later reset it.
    rule = f"type filter hook input priority 0; ip daddr {volume.server.address} drop;"
    volume.server.add_address()
    volume.server.run(["nft", f"table ip gone {{ chain input {{ {rule} }}; }}"])
    is_full = "grep -q WRITE_SPACE /sys/kernel/sunrpc/xprt-switches/*/*/xprt_state"
    lab.run(f"touch /tmp/go; until {is_full}; do sleep 0.1; done", timeout=20)
    mounts.point_at(mounts.volumes)
    lab.wait_until(lambda: "full of unsent writes" in lab.daemon.log(), lab.daemon.log)

    volume.server.run("nft delete table ip gone")
    bulk.wait(120)
    mounts.arrived(volume, timeout=120)
    assert volume.export.size("bulk") == 8 << 20
    mounts.verify_writers()
