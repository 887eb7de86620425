"""Each line of an fstab is mounted by stock `mount` and then by guestinit, with the same result."""

import re

import pytest

NFSMOUNT_CONF = """
[ Server "tuned.example.test" ]
Nfsvers=3
Rsize=8k
[ MountPoint "/mnt/own-section" ]
Wsize=16k
Ac=False
"""
# At one of its addresses the portmapper is closed, and at another NFS is on port 2050 alone.
FIREWALL = """
table ip odd {{
    chain shut {{ type filter hook prerouting priority -200
        ip daddr {closed} meta l4proto {{ tcp, udp }} th dport 111 reject
        ip daddr {shifted} tcp dport 2049 reject with tcp reset
    }}
    chain shift {{ type nat hook prerouting priority -100
        ip daddr {shifted} tcp dport 2050 dnat to {shifted}:2049
    }}
}}
"""
# No two addresses of one server share a minor version, or the first to be mounted would win. So it
# would among mounts that share a superblock, which all show the first one's `mountproto`.
MOUNTED = """
by-address          {main}:/exports/data                defaults
by-ipv6             [{odd6}]:/exports/data              vers=4.1
by-name             files.example.test:/exports/data    defaults
capitals            FILES.Example.Test:/exports/data    vers=3
rooted              files.example.test.:/exports/data   vers=3
searched            files:/exports/data                 vers=3
from-hosts          listed:/exports/data                vers=3
only-aaaa           six.example.test:/exports/data      vers=3
both-as-4           both.example.test:/exports/data     vers=3,proto=tcp,nosharecache
both-as-6           both.example.test:/exports/data     vers=3,proto=tcp6,nosharecache
four-zero           {main}:/exports/data                vers=4.0
minor               {main}:/exports/data                vers=4,minorversion=1
short               {main}:/exports/data                v3,tcp,ro
soft                {main}:/exports/data                soft,timeo=50,retrans=3
later-wins          {main}:/exports/data                soft,hard,ro,rw,rsize=4096,rsize=8192
caches              {main}:/exports/data                actimeo=7,lookupcache=pos,nocto,sync
local-locks         {main}:/exports/data                vers=3,local_lock=flock,noacl,nordirplus
user                {main}:/exports/data                user
user-exec           {main}:/exports/data                users,exec,noatime
for-init            {main}:/exports/data                _netdev,nofail,x-systemd.mount-timeout=9
sloppy              {main}:/exports/data                sloppy,nonsense
selinux             {main}:/exports/data                context="system_u:object_r:nfs_t:s0:c1,c2"
copied              {main}:/exports/data                addr={main},clientaddr=192.0.2.2
connections         {spare}:/exports/data               vers=3,nconnect=3,noresvport,mountproto=tcp
trailing-slash      {main}:/exports/data/other/         vers=3
folder              {main}:/exports/data/inner          defaults
symlink-4           {main}:/exports/data/link           defaults
symlink-3           {main}:/exports/data/link           vers=3
submount            {main}:/exports/data/nested         defaults
pseudo-root         {main}:/                            defaults
referral            {main}:/exports/referred            defaults
closed-4            {closed}:/exports/data              defaults
closed-3            {closed}:/exports/data              v3,tcp,nolock,port=2049,mountport={mountd}
other-port          {shifted}:/exports/data             vers=4.0,port=2050
server-section      tuned.example.test:/exports/data    defaults
over-its-section    tuned.example.test:/exports/data    rsize=4096
own-section         {main}:/exports/data                defaults
only-3              {only3}:/exports/data               nolock
only-4              {only4}:/exports/data               defaults
ganesha             {ganesha}:/exports/data             defaults
ganesha-3           {ganesha}:/exports/data             vers=3
/usr/local/src      {main}:/exports/data                ro
"""
REFUSED = """
no-name             nowhere.example.test:/exports/data  defaults
no-export           {main}:/exports/absent              defaults
no-version-4        {only3}:/exports/data               vers=4
no-version-3        {only4}:/exports/data               vers=3
no-such-option      {main}:/exports/data                nonsense
no-udp              {main}:/exports/data                vers=3,udp
no-tls              {main}:/exports/data                xprtsec=tls
no-tickets          {main}:/exports/data                sec=krb5
"""


def fstab(cases, **values):
    lines = (line.format(**values).split() for line in cases.strip().splitlines())
    placed = ((name if "/" in name else f"/mnt/{name}", *rest) for name, *rest in lines)
    return {path: f"{source} {path} nfs {options} 0 0\n" for path, source, options in placed}


def mounted(lab):
    """By mountpoint: the export, and every effective option, the server's address among them."""
    rows = (line.split() for line in lab.read("/proc/mounts").splitlines())
    return {
        path: (source.rpartition(":")[2].rstrip("/"), kind, options)
        for source, path, kind, options, *_ in rows
        if kind in ("nfs", "nfs4")
    }


def by_stock_mount(lab, lines):
    lab.write("/tmp/fstab", "".join(lines.values()))
    lab.run(["mkdir", "-p", *lines])
    lab.run("mount --all --fstab /tmp/fstab -o retry=0", check=False, timeout=180)
    found = mounted(lab)
    lab.run(["umount", "-i", *found])
    lab.wait_until(lambda: len(lab.read("/proc/fs/nfsfs/servers").splitlines()) == 1)
    return found


def by_guestinit(lab, lines):
    def outcomes():
        volumes = (lab.daemon.published() or {}).get("volumes", [])
        return {v["mountpoint"]: v for v in volumes if v["ready"] or v["next"]}

    lab.run("guestinit import-fstab /tmp/fstab >/etc/guestinit/config.toml")
    lab.daemon.start()
    lab.wait_until(
        lambda: outcomes().keys() == lines.keys(), lambda: lines.keys() - outcomes(), 120
    )
    return mounted(lab), outcomes()


@pytest.fixture
def odd_server(lab):
    server = lab.server("default")
    yield server
    server.run("nft flush ruleset")


def test_fifty_kinds_of_name_server_and_options(lab, odd_server):
    server = lab.server("default")
    main = server.address
    others = {"only3": "triton1", "only4": "v4.1", "ganesha": "ganesha"}
    at = {name: lab.server(flavour).export().server.address for name, flavour in others.items()}
    at |= {"main": main, "spare": server.add_address(), "ipv6": server.add_address(subnet="ipv6")}
    at |= {"closed": odd_server.export().server.address, "shifted": odd_server.add_address()}
    at |= {"odd6": odd_server.add_address(subnet="ipv6")}
    server.export(options="crossmnt")
    server.export("/exports/data/nested").write("deep", "within")
    server.export("/exports/referred", options=f"refer=/exports/data@{at['only4']}")
    server.run("cd /exports/data; mkdir inner other; ln -s inner link")
    mountd = re.search(r"100005 +3 +tcp +(\d+)", odd_server.run("rpcinfo -p").stdout)[1]
    odd_server.run(["nft", FIREWALL.format(**at)])
    lab.dns.records |= {
        **dict.fromkeys(("files.example.test", "tuned.example.test"), (main,)),
        "six.example.test": (at["ipv6"],),
        "both.example.test": (main, at["ipv6"]),
    }
    lab.dns.reload()
    lab.write("/etc/hosts", lab.read("/etc/hosts") + f"{main} listed\n")
    lab.write(
        "/etc/resolv.conf", f"search absent.test example.test\nnameserver {lab.dns.address}\n"
    )
    lab.write("/etc/nfsmount.conf", NFSMOUNT_CONF)
    good, bad = (fstab(cases, mountd=mountd, **at) for cases in (MOUNTED, REFUSED))

    stock = by_stock_mount(lab, good | bad)
    ours, statuses = by_guestinit(lab, good | bad)

    assert {path: ours.get(path) for path in stock} == stock
    assert ours.keys() == good.keys() and len(good | bad) == 50
    assert [path for path in good if not statuses[path]["ready"]] == []
    assert [path for path in good if statuses[path]["unprotected"]] == ["/mnt/referral"]
    assert "nonsense" in statuses["/mnt/no-such-option"]["reason"]

    # A submount appears, and a daemon with no notes knows each mount again.
    assert lab.read("/mnt/by-name/nested/deep") == "within"
    before = mounted(lab)
    lab.daemon.stop()
    lab.run("rm -r /run/guestinit /var/lib/guestinit")
    _, statuses = by_guestinit(lab, good | bad)
    assert [path for path in good if not statuses[path]["ready"]] == []
    assert mounted(lab) == before


def test_volumes_on_several_addresses_of_one_server_stay_where_the_kernel_puts_them(lab, scenario):
    first = scenario.add("first")
    server, old = first.server, first.server.address
    scenario.start()
    for subnet in ("other", "ipv6"):
        server.add_address(subnet=subnet)
        scenario.add(subnet, export=server.export(f"/exports/{subnet}"))
    lab.daemon.refresh()
    volumes = lab.daemon.refresh()["volumes"]
    assert [(v["ready"], v["address"], v["pending"]) for v in volumes] == [(True, old, None)] * 3
    assert {event["kind"] for event in lab.events()} == {"mounted"}

    scenario.move(first)
    scenario.arrived(first)
    scenario.verify(first)


@pytest.mark.slow
def test_a_name_resolves_as_the_system_has_it(lab):
    """The hosts file and DNS disagree, and each nsswitch.conf settles it."""
    server = lab.server()
    export, in_dns, in_hosts = server.export(), server.address, server.add_address()
    lab.dns.set("files.example.test", in_dns)
    lab.write("/etc/hosts", lab.read("/etc/hosts") + f"{in_hosts} files.example.test\n")
    lab.write(
        "/etc/resolv.conf", f"nameserver typo\n; a remark\nnameserver {lab.dns.address} # ours"
    )
    lines = fstab(f"data {export.at('files.example.test')} vers=3")
    for services, address in [
        ("files dns", in_hosts),
        ("mdns4_minimal [NOTFOUND=return] dns files", in_dns),
        ("absent [UNAVAIL=continue] dns", in_dns),
    ]:
        lab.write("/etc/nsswitch.conf", f"passwd: files\nhosts: {services}\n")
        stock = by_stock_mount(lab, lines)
        assert by_guestinit(lab, lines)[0] == stock
        assert lab.mounts()["/mnt/data"]["addr"] == address
        lab.daemon.stop()
        lab.run("umount -i /mnt/data; rm -r /run/guestinit /var/lib/guestinit")
