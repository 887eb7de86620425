"""Triton as it is: nothing rewrites `sdc:volumes`, so the new address must come from elsewhere."""

import json
import subprocess
import sys

import pytest

from tests.standins.vmapi import Vmapi
from tests.standins.volapi import Volapi

OWNER = "7b1f0c52-0000-4a68-b1c4-5e2a9d80f6a3"
STORAGE_VM = "a27c64e1-0000-4c5f-b8a6-3e9f1720d4cb"
DOMAIN = f"inst.{OWNER}.cns.example.test"
CLOUDAPI = """
[cloudapi]
url = "https://127.0.0.1:8443"
account = "acme"
key = "/root/cloudapi/key"
ca_file = "/root/cloudapi/ca.pem"
"""


def provision(lab, **exports):
    fields = {"mode": "rw", "type": "tritonnfs"}
    entries = [
        {"name": name, "nfsvolume": export.source, "mountpoint": f"/mnt/{name}", **fields}
        for name, export in exports.items()
    ]
    lab.publish(*entries, key="sdc:volumes")
    lab.daemon.start()
    for name in exports:
        lab.wait_for(name)
    return [lab.writer(f"/mnt/{name}", pause=0.2) for name in exports]


def follows_and_stays(lab, name, export, writer, old):
    new = export.server.address
    lab.wait_for(name, address=new)
    writer.wait_for_progress()
    export.server.set_addresses([old, new])
    volumes = lab.daemon.refresh()["volumes"]
    assert [volume["address"] for volume in volumes if volume["name"] == name] == [new]
    export.server.remove_address(old)
    assert not export.rival_can_lock(writer.name)
    writer.verify(export)


def test_a_volume_follows_a_name_that_the_resolvers_cache_still_hides(lab, scenario):
    lab.dns.set_ttl(3000)
    lab.dns.put_a_cache_in_front()
    volume = scenario.add(named=True)
    old = volume.server.address
    scenario.start()
    scenario.move(volume)
    scenario.arrived(volume)
    assert lab.run(["getent", "ahostsv4", volume.host]).stdout.split()[0] == old
    assert lab.daemon.refresh()["health"] == "ok"
    scenario.verify()


@pytest.mark.reboots
def test_cns_and_operator_sync_each_lead_a_busy_volume_and_the_next_boot_there(lab):
    by_cns, by_sync = lab.server().export(f"/zones/{STORAGE_VM}/data"), lab.server().export()
    first_cns, first_sync = by_cns.server.address, by_sync.server.address
    lab.metadata.values["sdc:dns_domain"] = DOMAIN
    lab.dns.set(f"{STORAGE_VM}.{DOMAIN}", first_cns)
    cns_writer, sync_writer = provision(lab, cns=by_cns, synced=by_sync)

    frozen = lab.metadata.values["sdc:volumes"]
    lab.dns.set(f"{STORAGE_VM}.{DOMAIN}", by_cns.server.move())
    follows_and_stays(lab, "cns", by_cns, cns_writer, first_cns)
    assert lab.metadata.values["sdc:volumes"] == frozen

    by_sync.server.move()
    with Volapi() as volapi, Vmapi() as vmapi:
        vm = vmapi.add_vm(OWNER, internal=lab.metadata.values)
        volapi.add_volume(OWNER, "cns", by_cns.at(first_cns), refs=[vm])
        volapi.add_volume(OWNER, "synced", by_sync.source, refs=[vm])
        urls = ["--volapi", volapi.url, "--vmapi", vmapi.url]
        subprocess.run([sys.executable, "-m", "guestinit", "operator", "sync", *urls], check=True)
    follows_and_stays(lab, "synced", by_sync, sync_writer, first_sync)

    lab.server(address=first_cns).export(by_cns.path)  # a stranger on the frozen address
    lab.reboot()
    addresses = {path: options["addr"] for path, options in lab.mounts().items()}
    assert addresses == {"/mnt/cns": by_cns.server.address, "/mnt/synced": by_sync.server.address}


@pytest.mark.reboots
@pytest.mark.slow
def test_with_no_dns_cloudapi_leads_a_busy_volume_and_the_next_boot_there(lab):
    export = lab.server("triton1").export()
    first = export.server.address
    lab.dns.stop()
    lab.run("rm -rf /root/cloudapi; mkdir /root/cloudapi")
    lab.run("ssh-keygen -q -t ecdsa -N '' -f /root/cloudapi/key")

    def list_volume():
        listed = [{"name": "data", "state": "ready", "filesystem_path": export.source}]
        lab.write("/root/cloudapi/volumes.json", json.dumps(listed))

    list_volume()
    api = lab.spawn("""
        cd /root/cloudapi
        PYTHONPATH=/opt/lab exec python3 -m tests.standins.cloudapi --listen 127.0.0.1:8443 \
            --public-key key.pub --volumes volumes.json --tls ca.pem
    """)
    lab.configure(CLOUDAPI)
    (writer,) = provision(lab, data=export)
    assert lab.wait_until(api.output).split() == ["https://127.0.0.1:8443"]  # asked only in need

    export.server.move()
    list_volume()
    lab.wait_for("data", address=export.server.address, timeout=120)
    writer.wait_for_progress()
    export.server.set_addresses([first, export.server.address])
    lab.daemon.refresh()
    export.server.remove_address(first)
    assert lab.daemon.log().count("data: moved") == 1
    writer.verify(export)

    lab.reboot()
    assert lab.mounts()["/mnt/data"]["addr"] == export.server.address
