"""The guest's disk image: built once for each recipe, then cached."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.waiting import LabError, say

RECIPE = Path(__file__).with_name("build-image.sh")
TOOLS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "qemu-img": "qemu-utils",
}


def cache_folder():
    folder = Path(os.environ.get("GUESTINIT_LAB_CACHE") or Path.home() / ".cache/guestinit")
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def ensure_image():
    """Returns the folder that holds vmlinuz, root.img and python/. Call with the lab's lock."""
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    missing = [package for tool, package in TOOLS.items() if not shutil.which(tool, path=path)]
    if missing:
        raise LabError(f"the lab needs {', '.join(missing)}: run `make setup`")
    suite = os.environ.get("GUESTINIT_LAB_SUITE") or "bookworm"
    image = cache_folder() / f"{suite}-{hashlib.sha256(RECIPE.read_bytes()).hexdigest()[:12]}"
    if image.exists():
        return image

    say(f"building the guest's image in {image}; this takes a few minutes, once")
    unfinished = tempfile.mkdtemp(prefix="unfinished-", dir=image.parent)
    sudo = ["sudo", "--preserve-env=http_proxy,https_proxy"] if os.geteuid() else []
    if subprocess.run([*sudo, "bash", RECIPE, unfinished, suite, sys.executable]).returncode:
        raise LabError(f"the image did not build; what is left of it is in {unfinished}")
    os.rename(unfinished, image)
    return image
