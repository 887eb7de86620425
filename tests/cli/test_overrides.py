"""Damage to the file of pins, pauses and attached addresses."""

import json

import pytest

GOOD = {"format": 1, "pins": {"data": "192.0.2.9"}, "paused": ["logs"], "addresses": []}


@pytest.fixture
def file(guest):
    guest.publish(guest.volume("data"), guest.volume("logs"))
    return guest.folder / "overrides.json"


def wishes(report):
    volumes = report["volumes"]
    paused = [volume["name"] for volume in volumes if volume["state"] == "paused"]
    return paused, [volume["name"] for volume in volumes if volume["origin"] == "pin"]


def complaint(report):
    (message,) = (each["message"] for each in report["problems"] if each["subject"] == "overrides")
    return message


def is_up(report):
    return report["daemon"] and report["volumes"]


@pytest.mark.parametrize(("content", "kept"), [(GOOD, (["logs"], ["data"])), (None, ([], []))])
def test_what_a_daemon_last_read_stands_after_its_restart(guest, file, content, kept):
    if content:
        file.write_text(json.dumps(content))  # as an earlier release left it
    with guest.started("run"):
        guest.status_when(is_up)
        file.write_text('{"format": 1, "pi')
        assert "last good copy" in complaint(guest.json("status", 3))
    (guest.folder / "run/status.json").unlink()
    with guest.started("run"):
        report = guest.status_when(is_up)
    assert wishes(report) == kept and "last good copy" in complaint(report)


def test_the_next_command_starts_from_what_the_last_one_wrote(guest, file):
    guest.run("refresh", 3)
    guest.run("pause logs")
    file.write_text("")
    assert wishes(guest.json("status", 3)) == (["logs"], [])
    guest.run("pin data 192.0.2.9", 3)
    assert json.loads(file.read_text()) == GOOD
