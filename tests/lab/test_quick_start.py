"""The README's quick start as written, and the package's life after it, on a plain host."""

import re

import pytest

from tests.images.built import BUNDLED_DEB, CHECKOUT, DEB, FORGET_THE_CHECKOUT

# The lab's Debian 11 has these from pip, and a real one does not.
FROM_PIP = "cd /usr/lib/python3/dist-packages; rm -r cachetools click dns pyroute2 tenacity tomli"


@pytest.mark.reboots
@pytest.mark.timeout(600)
def test_it_is_installed_follows_and_is_upgraded_and_removed_under_moved_mounts(lab):
    readme = (CHECKOUT / "README.md").read_text()
    commands = re.search(r"(?s)## On any Linux host.*?```sh\n(.*?)```", readme)[1]
    install, _ = commands.splitlines()
    lab.spoiled, deb = True, DEB
    if "bullseye" in lab.read("/etc/os-release"):
        deb = BUNDLED_DEB
        lab.run(FROM_PIP)
    assert deb.exists(), f"build {deb.name} first"
    lab.write(f"/tmp/dist/{DEB.name}", deb.read_bytes())
    lab.write("/tmp/product", "A plain host\n")
    lab.run(FORGET_THE_CHECKOUT + "mount --bind /tmp/product /sys/class/dmi/id/product_name")
    exports = {name: lab.server().export() for name in ("data", "old")}

    def announce(address_of):
        lab.dns.records = {f"{n}.example.test": (address_of(e.server),) for n, e in exports.items()}
        lab.dns.reload()

    def move():
        announce(lambda server: server.move())
        for name, export in exports.items():
            assert lab.wait_for(f"mnt-{name}", address=export.server.address)["redirected_from"]
            writers[name].wait_for_progress()

    announce(lambda server: server.address)
    lab.mount(exports["data"].at("data.example.test"), "/mnt/data")
    lab.mount(exports["old"].at("old.example.test"), "/mnt/old", "vers=4.0")
    lab.mount(exports["old"].at("old.example.test"), "/mnt/beside")  # which needs a redirect
    writers = {name: lab.writer(f"/mnt/{name}", pause=0.5) for name in exports}

    lab.run(f"cd /tmp\n{commands}", timeout=240)
    lab.wait_for("mnt-beside", ready=True)
    lab.daemon.refresh()  # an idle mount is known only by what the daemon has noted of it
    move()

    first = lab.daemon.pid()
    lab.run(f"cd /tmp\n{install} --reinstall", timeout=240)
    assert lab.daemon.pid() not in (None, first)
    move()

    lab.run("umount /mnt/beside")
    lab.wait_until(
        lambda: lab.read("/proc/fs/nfsfs/servers").count("\nv4") == 2, "its client to go"
    )
    said = lab.run("apt-get purge -y guestinit", timeout=240).stdout
    can_repoint = lab.exists("/sys/kernel/sunrpc")
    named = re.findall(r"/mnt/(\w+) reaches \S+ by a redirect", said)
    assert named == (["data"] if can_repoint else ["data", "old"]), said
    assert lab.run("pgrep -f 'guestinit [r]un'; command -v guestinit", check=False).stdout == ""
    for name, export in exports.items():
        if name == "old" and can_repoint:
            lab.run("nft flush ruleset")
        writers[name].wait_for_progress()
        assert not export.rival_can_lock("records")
        writers[name].verify(export)
    assert lab.metadata.requests == []
