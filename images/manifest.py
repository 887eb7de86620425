"""Prints an image's imgadm manifest. install-image.sh fills in "files" on the SmartOS host.

Usage: python images/manifest.py kvm|lx VERSION IMAGE
"""

import json
import sys
import time
import uuid
from pathlib import Path


def manifest(kind: str, version: str, image: Path) -> dict[str, object]:
    requirements = {"networks": [{"name": "net0", "description": "public"}], "ssh_key": True}
    built = image.stat()
    particulars = {
        # With no brand required, it serves both KVM and bhyve.
        "kvm": {
            "type": "zvol",
            "nic_driver": "virtio",
            "disk_driver": "virtio",
            "cpu_type": "host",
            "image_size": built.st_size >> 20,
        },
        "lx": {
            "type": "lx-dataset",
            "requirements": {**requirements, "brand": "lx"},
            "tags": {"kernel_version": "5.10.0"},
        },
    }
    return {
        "v": 2,
        "uuid": str(uuid.uuid4()),
        "owner": str(uuid.UUID(int=0)),
        "name": f"debian-12-guestinit-{kind}",
        "version": version,
        "description": "Debian 12 with guestinit, which follows NFS volumes when they move",
        "os": "linux",
        "state": "active",
        "disabled": False,
        "public": False,
        "published_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(built.st_mtime)),
        "requirements": requirements,
        "users": [{"name": "root"}],
        "files": [],
        **particulars[kind],
    }


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(manifest(sys.argv[1], sys.argv[2], Path(sys.argv[3])), indent=2))
