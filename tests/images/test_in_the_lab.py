"""The deb, the bundle and the LX tree do the main job on the lab's kernel and NFS servers."""

import json
import shlex
import shutil
import subprocess

import pytest

from tests.images.built import BUNDLE, DEB, NAME, TREE
from tests.images.second_disk import lab_with_disk, volume
from tests.standins import zone as standin

pytestmark = pytest.mark.timeout(0)  # see test_kvm_image.py

# The lab's network and NFS programs, and the rest from the tree, whose own init it boots.
CONTAINER = """
mkdir /sys/fs/cgroup/zone
echo $$ >/sys/fs/cgroup/zone/cgroup.procs
exec unshare --mount --pid --uts --ipc --cgroup --fork sh -ec '
    mount --bind /built/zone /built/zone
    cd /built/zone
    mount -t proc proc proc
    mount -t sysfs -o ro sys sys
    mount -t cgroup2 cgroup sys/fs/cgroup
    mount -t tmpfs dev dev
    cp -a /dev/null /dev/zero /dev/random /dev/urandom /dev/tty dev
    pivot_root . media
    umount -l /media
    exec env container=lab /sbin/init'
"""
NATIVE = {
    **standin.scripts("lx", "/", "python3", "/native/zone.py"),
    "native/usr/sbin/mdata-get": '#!/bin/sh\nexec cat "/native/keys/$1"\n',
}


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """A lab of its own, with the packages and the LX tree on a second disk, at /built."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "files/zone").mkdir(parents=True)
    shutil.copy(DEB, folder / "files")
    subprocess.run(["tar", "-xf", BUNDLE, "-C", folder / "files"], check=True)
    subprocess.run(["tar", "--numeric-owner", "-xf", TREE, "-C", folder / "files/zone"], check=True)
    with lab_with_disk(folder) as lab:
        yield lab


@pytest.mark.parametrize(
    ("name", "install", "remove"),
    [
        ("deb", f"dpkg --install /built/{DEB.name}", "dpkg -r guestinit; dpkg --purge guestinit"),
        ("bundle", f"/built/{NAME}/install.sh", "/opt/guestinit/install.sh --uninstall"),
    ],
    ids=["deb", "bundle"],
)
def test_it_follows_a_move_and_no_upgrade_or_removal_interrupts(guest, name, install, remove):
    export = guest.server().export()
    guest.publish(volume(export, name))
    guest.run(install, timeout=240)
    guest.wait_for(name)
    writer, first = guest.writer(f"/mnt/{name}", pause=0.5), guest.daemon.pid()

    guest.run(install, timeout=240)
    assert guest.daemon.pid() not in (None, first)
    address = export.server.move()
    guest.publish(volume(export, name))
    guest.wait_for(name, address=address, timeout=120)
    writer.wait_for_progress()

    guest.run(remove, timeout=240)
    assert guest.run("pgrep -f 'guestinit [r]un'", check=False).stdout == ""
    assert guest.run("command -v guestinit", check=False).stdout == ""
    writer.wait_for_progress()
    assert not export.rival_can_lock("records")
    writer.verify(export)
    guest.run(f"umount /mnt/{name}; rm -rf /var/lib/guestinit /run/guestinit")


def test_the_lx_tree_boots_in_a_container_and_follows_a_move(guest):
    def put(path, text):
        guest.write(f"/built/zone/{path}", text, 0o755)

    def publish():
        put("native/keys/guestinit:volumes", json.dumps([volume(export, "data")]))

    def inside(script):
        return guest.run(f"nsenter -a -t {init} sh -ec {shlex.quote(script)}", timeout=120).stdout

    def mounted():
        return f",addr={export.server.address}" in guest.read(f"/proc/{init}/mounts")

    export = guest.server().export()
    export.write("kept", "from before")
    publish()
    for path, script in NATIVE.items():
        put(path, script)
    put("native/keys/sdc:hostname", "zone1")
    put("native/keys/root_authorized_keys", "a key")
    put("native/keys/user-script", "#!/bin/sh\ncp /mnt/data/kept /root/\n")
    put("var/svc/provisioning", "")
    put("etc/guestinit/config.toml", 'brand = "lx"\n')  # uname cannot say so here
    put(standin.CALLS, "")
    # The stand-in for the native mount works through Linux's.
    guest.run("""
        cd /built/zone
        mkdir native/.zonecontrol
        cp /opt/lab/tests/standins/zone.py native/
        cp /sbin/mount.nfs sbin/
        cp -n /etc/netconfig etc/
        cp -n $(ldd /sbin/mount.nfs | grep -o '/lib/[^ ]*') lib/x86_64-linux-gnu/
    """)
    socket = f"/built/zone/{standin.SOCKETS['lx']}"
    host = ["python3", "-SI", "/opt/lab/tests/standins/zone.py", "/", "metadata", socket]
    guest.spawn(["exec", *host, "/built/zone/native/keys"])
    guest.wait_until(lambda: guest.exists(socket), "the metadata socket")
    guest.run("systemctl start rpc-statd")

    container = guest.spawn(CONTAINER)
    children = f"/proc/{container.pid}/task/{container.pid}/children"
    guest.wait_until(lambda: guest.exists("/built/zone/root/kept"), container.output, 120)
    init = int(guest.read(children))
    assert mounted()
    assert inside("hostname; cat /root/.ssh/authorized_keys") == "zone1\na key\n"
    assert guest.exists("/built/zone/var/svc/provision_success")
    assert inside("systemctl show -P ProtectSystem systemd-logind") == "no\n"

    export.server.move()
    publish()
    guest.wait_until(mounted, lambda: inside("journalctl -u guestinit"), 120)
    assert inside("cat /mnt/data/kept") == "from before"
