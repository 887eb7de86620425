"""The scripts for guests that exist, and for a SmartOS host. illumos's programs are stand-ins."""

import gzip
import hashlib
import json
import subprocess

import pytest

from tests.images.built import BUNDLE, CHECKOUT, DISK, MANIFESTS, TREE
from tests.images.sandbox import Sandbox

URL = f"file:///dist/{BUNDLE.name}"
VALIDATE = """
const rules = require("imgmanifest"), manifest = JSON.parse(process.argv[1]);
console.log(JSON.stringify(
    rules.validateMinimalManifest(manifest) ||
    rules.validateDcManifest({...manifest, activated: true})));
"""


def write_scripts(sandbox, url=URL, sha256=None):
    sha256 = sha256 or hashlib.sha256(BUNDLE.read_bytes()).hexdigest()
    argv = ["python3", CHECKOUT / "images/scripts.py", sandbox.path("/tmp"), url, sha256]
    return subprocess.run(argv, capture_output=True, text=True)


def objections(manifest):
    """What imgadm's own library has against it."""
    argv = ["node", "-e", VALIDATE, json.dumps(manifest)]
    return json.loads(subprocess.check_output(argv, cwd=CHECKOUT / "build/packaging"))


def test_the_user_script_installs_once(debian):
    write_scripts(debian)
    assert "Installed guestinit" in debian.inside("/tmp/user-script").stdout
    assert debian.inside("/tmp/user-script").stdout == ""
    debian.inside("guestinit --version; systemctl is-enabled guestinit")


def test_a_wrong_checksum_or_url_installs_nothing(debian):
    assert "URL must" in write_scripts(debian, url="bundle.tar.gz").stderr
    assert "SHA256 must" in write_scripts(debian, sha256="abc").stderr
    write_scripts(debian, sha256="0" * 64)
    assert "SHA-256 is" in debian.inside("/tmp/user-script", 1).stderr
    write_scripts(debian, url="file:///it's&gone")
    assert "it's&gone" in debian.inside("/tmp/user-script", 37).stderr
    assert not debian.path("/opt/guestinit").exists()


def test_cloud_init_accepts_and_runs_the_snippet(tmp_path):
    with Sandbox("kvm", tmp_path) as guest:
        write_scripts(guest)
        guest.inside("""
            cloud-init schema --config-file /tmp/cloud-config.yaml
            cloud-init --file /tmp/cloud-config.yaml single --name runcmd --frequency always || :
        """)
        guest.inside("sh $(find /var/lib/cloud -name runcmd -type f); guestinit --version")


@pytest.fixture
def zone(debian):
    debian.inside("mkdir /etc/svc")
    debian.stand_in("mdata-put", "svcadm", "sm-prepare-image", "zonename")
    debian.stand_in("svcs", script="echo online")
    debian.stand_in("uname", script="echo SunOS")
    return debian


def test_the_prepare_script_keeps_imgadms_contract(zone):
    write_scripts(zone)
    zone.write("/etc/guestinit/overrides.json", "{}")
    zone.inside("/tmp/prepare-image || { cat /tmp/*.log; exit 1; }")
    assert [call for call in zone.calls() if not call.startswith(("svc", "uname", "zonename"))] == [
        "mdata-put prepare-image:state running",
        "mdata-put prepare-image:state success",
        "sm-prepare-image -y",
    ]
    assert zone.path("/var/svc/manifest/site/guestinit.xml").exists()
    assert not zone.path("/etc/guestinit/overrides.json").exists()


def test_the_prepare_script_tells_imgadm_why_it_failed(zone):
    write_scripts(zone, sha256="0" * 64)
    zone.inside("/tmp/prepare-image", 1)
    *_, why, state = zone.calls()
    assert why.startswith("mdata-put prepare-image:error installing guestinit failed")
    assert "SHA-256" in why
    assert state == "mdata-put prepare-image:state error"


@pytest.mark.parametrize("image", [DISK, TREE], ids=["kvm", "lx"])
def test_imgadm_gets_a_manifest_that_it_accepts(debian, image):
    built = json.loads(MANIFESTS[image].read_text())
    assert objections({**built, "type": "disk"})
    debian.stand_in("imgadm")
    debian.stand_in("gtar", script='tar "$@"')
    debian.stand_in("digest", script='sha1sum <"$3" | cut -c-40')
    zfs = """case $1 in
        create) mkdir -p /dev/zvol/rdsk/zones; ln -s /dev/null "/dev/zvol/rdsk/$4" ;;
        get) echo /tmp/dataset ;;
        send) echo stream ;;
    esac; true"""
    debian.stand_in("zfs", script=zfs)
    # An overlay may renumber a directory's inode, which tar takes for a rename.
    debian.outside(f"mount --mkdir -t tmpfs dataset {debian.root}/tmp/dataset")
    debian.write("/tmp/image.json", MANIFESTS[image].read_text())
    debian.inside(f"cd /tmp; /dist/install-image.sh image.json /dist/{image.name}")

    stream = debian.path("/tmp/image.zfs.gz").read_bytes()
    file = {"sha1": hashlib.sha1(stream).hexdigest(), "size": len(stream), "compression": "gzip"}
    manifest = json.loads(debian.path("/tmp/image.imgmanifest").read_text())
    assert gzip.decompress(stream) == b"stream\n"
    assert manifest == {**built, "files": [file]}
    assert objections(manifest) is None
    assert debian.calls()[-2:] == [
        "imgadm install -m image.imgmanifest -f image.zfs.gz",
        f"zfs destroy -r zones/unfinished-{built['uuid']}",
    ]
    assert debian.path("/tmp/dataset/root/usr/bin/guestinit").exists() == (image == TREE)
