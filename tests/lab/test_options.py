"""Each option of nfs(5), on a mount that follows a move or is shown as unprotected."""

import gzip
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

# By server. Its mounts of one version share a connection, whose options the first one sets.
FOLLOWED = {
    "repointed": [
        "nfsvers=3,nconnect=2,noresvport,hard,intr,noac,noacl,nordirplus,namlen=200,fg,retry=1",
        "vers=3,soft,timeo=900,retrans=4,nocto,local_lock=flock,mountproto=udp,mountvers=3,fsc",
        "vers=4,minorversion=0,noresvport,softerr,softreval,migration,lookupcache=none,sync",
    ],
    "redirected": [
        "vers=3,tcp,lock,acl,rdirplus,resvport,sharecache,rsize=4096,wsize=4096,nointr,bg,ac,cto",
        "vers=3,nolock,nosharecache,mounthost={address},mountport={mountd},port=2049,sloppy,nofsc",
        "vers=4.1,nconnect=3,noresvport,clientaddr=192.0.2.2,actimeo=1,nomigration",
        "vers=4.2,max_connect=4,notrunkdiscovery,acregmin=1,acregmax=2,acdirmin=1,acdirmax=2",
    ],
    "ipv6": ["vers=3,proto=tcp6,sec=sys:krb5", "vers=4.2,proto=tcp6,sec=sys,trunkdiscovery"],
}
OF_NEWER_KERNELS = {"xprtsec": "xprtsec=none", "noalignwrite": "noalignwrite"}
# Debian's kernels have no UDP, and the lab has no RDMA. tests/inputs/test_obstacles.py has them.
NOT_HERE = {"udp", "rdma"}
ONLY_IN_THE_MANUAL = {"nosoftreval"}  # the kernel refuses it


def in_the_manual(lab):
    page = gzip.decompress(lab.read_bytes("/usr/share/man/man5/nfs.5.gz")).decode()
    section = page.partition('.SH "MOUNT OPTIONS"')[2].partition("\n.SH")[0]
    headings = re.findall(r"(?m)^\.TP.*\n\.B[IR]? ([^=\n]*)", section)
    return {name for heading in headings for name in re.findall(r"\w+", heading)}


def host(name):
    return f"{name}.example.test"


def side_by_side(function, items):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(function, items))


def test_every_option_follows_a_move(lab):
    subnets = {name: "ipv6" if name == "ipv6" else "main" for name in FOLLOWED}
    exports = {
        name: lab.server("default", subnet=subnet).export() for name, subnet in subnets.items()
    }
    lab.dns.records = {host(name): (export.server.address,) for name, export in exports.items()}
    lab.dns.reload()
    manual, mounts, writers = in_the_manual(lab), {}, {}
    newer = [option for name, option in OF_NEWER_KERNELS.items() if name in manual]
    for name, lines in FOLLOWED.items():
        server = exports[name].server
        mountd = re.search(r"100005 +3 +udp +(\d+)", server.run("rpcinfo -p").stdout)[1]
        for number, line in enumerate(lines):
            options = ",".join([line.format(address=server.address, mountd=mountd), *newer])
            lab.mount(exports[name].at(host(name)), f"/mnt/{name}{number}", options)
            mounts[f"{name}{number}"] = exports[name], options
    tried = {word.partition("=")[0] for _, line in mounts.values() for word in line.split(",")}
    assert len(manual) > 50 and manual - tried == NOT_HERE | ONLY_IN_THE_MANUAL

    def start(name):
        writers[name] = writer = lab.writer(f"/mnt/{name}", name=name, pause=0.5, lock=False)
        writer.toggle_lock(), writer.toggle_lock()  # so that a lock manager's connection is made
        lab.wait_for(f"mnt-{name}", ready=True, unprotected=None)

    def finish(name):
        (export, options), writer = mounts[name], writers[name]
        status = lab.wait_for(f"mnt-{name}", address=export.server.address, unprotected=None)
        assert bool(status["redirected_from"]) != name.startswith("repointed")
        writer.wait_for_progress()
        writer.toggle_lock()
        assert export.rival_can_lock(name) == ("nolock" in options), name
        writer.verify(export)

    lab.configure("follow.enabled = true")
    lab.daemon.start()
    side_by_side(start, mounts)
    lab.daemon.refresh()
    lab.dns.records = {host(n): (e.server.move(subnet=subnets[n]),) for n, e in exports.items()}
    lab.dns.reload()
    side_by_side(finish, mounts)


@pytest.mark.slow
def test_a_connection_that_stays_behind_is_never_green(lab):
    if not lab.exists("/sys/kernel/sunrpc"):
        pytest.skip("this kernel has no trunking")
    exports = {name: lab.server("default").export() for name in ("trunked", "locking")}
    trunked, locking = (export.server for export in exports.values())
    lab.dns.records = {host(name): (export.server.address,) for name, export in exports.items()}
    lab.dns.reload()
    first, second, home = trunked.address, trunked.add_address(), locking.address
    for source in (host("trunked"), second):
        lab.mount(
            exports["trunked"].at(source), f"/mnt/{source.partition('.')[0]}", "max_connect=2"
        )
    lab.mount(exports["locking"].at(host("locking")), "/mnt/locking", "vers=3,noresvport")
    lab.configure('follow.enabled = true\nstrategy = "redirect"')
    lab.daemon.start()
    assert second in lab.wait_for("mnt-trunked", cause="unprotected", ready=True)["unprotected"]
    assert "noresvport" in lab.wait_for("mnt-locking", cause="unprotected")["unprotected"]
    writers = {name: lab.writer(f"/mnt/{name}", pause=0.5, lock=False) for name in exports}

    # What can be followed still is.
    lab.dns.set(host("locking"), address := locking.move())
    assert home in lab.wait_for("mnt-locking", "blocked", address=address)["reason"]
    trunked.remove_address(first)
    lab.dns.set(host("trunked"), address := trunked.add_address())
    lab.wait_for("mnt-trunked", address=address)
    for writer in writers.values():
        writer.wait_for_progress()

    trunked.remove_address(second)
    assert second in lab.wait_for("mnt-trunked", "blocked")["reason"]
    assert lab.daemon.published()["health"] == "degraded"
    trunked.add_address(second)
    lab.wait_for("mnt-trunked", cause="unprotected")
    for name, writer in writers.items():
        writer.verify(exports[name])
