"""Takes the guest back to how a test expects to find it, or raises."""

import shlex
import time

from tests.lab.daemon import CGROUP, CURSOR, UNITS
from tests.lab.exports import DISKS
from tests.lab.waiting import wait_until

# Mounts that the system makes on demand.
SYSTEM_MOUNTS = ("/run/rpc_pipefs", "/run/credentials/", "/run/systemd/")
SCRATCH = "/mnt /srv /media /tmp /etc/guestinit"
STATE = "/var/lib/guestinit /run/guestinit /run/guestinit-relay /run/guestinit-staging"
STATE += " /sys/fs/bpf/guestinit"


def reset(lab):
    stop_processes(lab)
    restored = lab.restore_files()
    if any(path.startswith(("/etc/systemd/", "/etc/fstab")) for path in restored):
        lab.run("systemctl daemon-reload")
    lab.network.repair()
    drop_mounts(lab)

    # Linux's servers share one count of session memory, which any start zeroes. If sessions end
    # after that, new ones get a single slot, with which a client deadlocks as it recovers.
    for server in lab.servers:
        server.clear()
    for server in lab.servers:
        server.start(grace=False)
    if lab.network.has_second:
        lab.network.remove_second()
    lab.network.used.clear()
    lab.dns.reset()
    lab.call("set_clock", time.time())
    lab.run(f"""
        remove() {{ rm -rf --one-file-system {SCRATCH} {STATE} {DISKS} /var/lib/nfs/sm/*; }}
        remove 2>/dev/null || {{ chattr -Rf -i {SCRATCH} {STATE} || true; remove; }}
        mkdir {SCRATCH}
        chmod 1777 /tmp
        dmesg --clear
        journalctl -q -n 1 --cursor-file={CURSOR}.new
        mv {CURSOR}.new {CURSOR}
    """)


def stop_processes(lab):
    lab.call("kill_started")
    # Killed first, so that no unit waits for a dead server as it stops.
    lab.run(
        f"""
        [ ! -d {CGROUP} ] || echo 1 >{CGROUP}/cgroup.kill || systemctl kill -s KILL guestinit || :
        systemctl stop --job-mode=ignore-dependencies {UNITS}
        [ ! -d /run/guestinit-relay ] || systemctl stop guestinit-relay
        systemctl reset-failed {UNITS}
        """,
        check=False,
        timeout=20,
    )


def drop_mounts(lab):
    """The kernel keeps an NFS client until a server answers it, so every address comes back."""
    taken = {address for server in lab.servers for address in server.addresses}
    for server in lab.servers:
        server.restore()
        if not server.running:
            server.start(grace=False)
    if nfs_is_gone(lab) and not extra_mounts(lab):
        return
    for server in lab.servers:
        back = [old for old in dict.fromkeys(server.former_addresses) if old not in taken]
        taken.update(back)
        server.set_addresses(server.addresses + back)
    if not lab.network.has_second and any(address.startswith("203.") for address in taken):
        lab.network.add_second()

    def gone():
        if paths := extra_mounts(lab):
            lab.run(f"umount -f -l -i -c {shlex.join(paths)}", check=False, timeout=20)
        return nfs_is_gone(lab) and not extra_mounts(lab)

    wait_until(gone, "the NFS mounts and their kernel clients to go", timeout=20)


def extra_mounts(lab):
    return [
        path
        for path, kind, _ in reversed(lab.mount_table())
        if (path, kind) not in lab.mounts_at_boot and not path.startswith(SYSTEM_MOUNTS)
    ]


def nfs_is_gone(lab):
    return len(lab.read("/proc/fs/nfsfs/servers").splitlines()) == 1  # the heading
