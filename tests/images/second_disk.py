"""A lab of its own, without the checkout's code, and with built files on a second disk."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.images.built import FORGET_THE_CHECKOUT
from tests.lab import machine
from tests.lab.image import ensure_image
from tests.lab.lab import Lab


@contextmanager
def lab_with_disk(folder):
    """What is in `folder/files` appears at /built."""
    subprocess.run(["mke2fs", "-qt", "ext4", "-d", "files", "disk", "1G"], cwd=folder, check=True)
    disk = ["-drive", f"if=virtio,format=raw,cache=unsafe,file={folder}/disk"]
    qemu = machine.qemu
    with machine.host_lock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "qemu", lambda *arguments: qemu(*arguments) + disk)
        lab = Lab(ensure_image())
        try:
            lab.run(FORGET_THE_CHECKOUT + "modprobe virtio_blk; mount --mkdir /dev/vda /built")
            yield lab
        finally:
            lab.close()
    shutil.rmtree(folder)


def volume(export, name):
    return {"name": name, "nfsvolume": export.source, "mountpoint": f"/mnt/{name}"}
