"""`guestinit move` on a guest where nothing has been installed."""

import subprocess
import sys

import pytest

from tests.images.built import BUNDLE, NAME, WHEEL
from tests.images.second_disk import lab_with_disk

pytestmark = pytest.mark.timeout(0)  # see test_kvm_image.py

COMMANDS = {
    "4.2": f"python3 -I -S /built/{NAME}/launcher.py",  # without the guest's own libraries
    "3": "PYTHONPATH=/built/wheel python3 /built/wheel/bin/guestinit",
}


def test_the_unpacked_bundle_and_a_wheel_each_free_a_hung_writer(tmp_path):
    (files := tmp_path / "files").mkdir()
    subprocess.run(["tar", "-xf", BUNDLE, "-C", files], check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target"]
    subprocess.run([*install, files / "wheel", WHEEL], check=True)
    with lab_with_disk(tmp_path) as lab:
        for version, command in COMMANDS.items():
            export = lab.server().export()
            lab.mount(export.source, f"/mnt/{version}", f"vers={version}")
            writer, old = lab.writer(f"/mnt/{version}", pause=0.5), export.server.address
            new = export.server.move()
            assert f"moved to {new}" in lab.run(f"{command} move {old} {new}", timeout=240).stdout
            writer.wait_for_progress()
            writer.verify(export)
