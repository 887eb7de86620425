"""Docker's record of a volume, as 20.10 writes it."""

import json
import os

import pytest

from guestinit.linux import docker
from guestinit.model import Mount

A, NAME = "192.0.2.10", "files.example.test"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "volumes/data").mkdir(parents=True)
    return tmp_path / "volumes/data"


def record(folder, options):
    fields = {
        "MountType": "nfs",
        "MountOpts": options,
        "MountDevice": ":/data",
        "Quota": {"Size": 0},
    }
    (folder / "opts.json").write_text(json.dumps(fields))
    return Mount(f"{folder}/_data", "/data", A, "0:41", first_address=A)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (f"addr={NAME}", NAME),
        ("rw,mountaddr=other,clientaddr=guest,addr=Files.Example.Test.,vers=4", NAME),
        (f"addr={A},rw", ""),
        ("addr=2001:db8::1", ""),
        ("addr=\x1b[2J", ""),
        ("addr=", ""),
        ("rw", ""),
        (None, ""),
    ],
)
def test_only_a_name_counts(folder, options, name):
    record(folder, options)
    assert docker.name_in(str(folder)) == name


@pytest.mark.parametrize("content", [b"", b"null", b"[]", b"{", b"\xff", b"[" * 100_000])
def test_a_damaged_record_gives_none(folder, content):
    (folder / "opts.json").write_bytes(content)
    assert docker.name_in(str(folder)) == ""


def test_a_record_that_a_user_could_have_planted_gives_none(folder, monkeypatch):
    record(folder, f"addr={NAME}")
    (folder / "opts.json").rename(folder / "elsewhere")
    (folder / "opts.json").symlink_to("elsewhere")
    assert docker.name_in(str(folder)) == ""

    (folder / "opts.json").unlink()
    os.mkfifo(folder / "opts.json")
    assert docker.name_in(str(folder)) == ""

    (folder / "elsewhere").replace(folder / "opts.json")
    os.chown(folder / "opts.json", os.geteuid() or 1000, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert docker.name_in(str(folder)) == ""


def test_a_name_lasts_as_long_as_the_file_system_and_no_longer(folder):
    records, volume = docker.Records(), record(folder, f"addr={NAME}")
    assert records.names([volume]) == {"0:41": NAME}
    assert records.names([volume._replace(mountpoint="/proc/7/root/data")]) == {"0:41": NAME}
    assert records.names([]) == {}
    assert records.names([record(folder, f"addr={A}")]) == {}
