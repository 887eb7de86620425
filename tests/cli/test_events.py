import logging
import os

from guestinit.status import events
from guestinit.status.events import Events


def test_an_event_is_kept_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    Events(tmp_path, "a").add("moved", "data", "DNS changed", stalled=1.234, address="192.0.2.2")
    (event,) = Events(tmp_path, "a").read()
    assert (event["kind"], event["stalled"], event["address"]) == ("moved", 1.23, "192.0.2.2")
    assert caplog.messages == ["data: moved: DNS changed (I/O stalled for 1.2 s)"]


def test_those_that_were_held_are_written_in_order_once_the_hold_ends(tmp_path):
    history = Events(tmp_path, "a")
    for kind in ("announced", "moved"):
        history.hold()
        history.add(kind, "data", "")
    assert history.read() == []
    history.flush()
    history.add("recovered", "data", "")
    assert [event["kind"] for event in history.read()] == ["announced", "moved", "recovered"]


def test_a_machine_made_from_an_image_sees_none_of_the_originals(tmp_path):
    Events(tmp_path, "original").add("mounted", "data", "")
    assert Events(tmp_path, "copy").read() == []


def test_history_is_bounded_and_keeps_the_newest(tmp_path):
    history = Events(tmp_path, "a")
    for number in range(1500):
        history.add("moved", f"data{number}", "x" * 5000, number=number)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2 * events.MOST_BYTES
    numbers = [event["number"] for event in history.read()]
    assert len(numbers) > 200 and numbers == list(range(1500 - len(numbers), 1500))
    assert [event["number"] for event in history.read(last=2)] == [1498, 1499]


def test_anybody_can_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        Events(tmp_path, "a").add("mounted", "data", "")
    finally:
        os.umask(before)
    assert (tmp_path / "events.jsonl").stat().st_mode & 0o777 == 0o644


def test_damage_costs_only_the_damaged_lines(tmp_path):
    history = Events(tmp_path, "a")
    history.add("first", "data", "")
    with (tmp_path / "events.jsonl").open("ab") as file:
        file.write(b'\xff\0\n[]\n{"format": 1, "owner": "a"}\n{"format": 1, "own')
    history.add("second", "data", "")
    assert [event["kind"] for event in history.read()] == ["first", "second"]


def test_a_disk_that_refuses_still_leaves_the_log_line(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "file").touch()
    Events(tmp_path / "file", "a").add("mounted", "data", "")
    assert caplog.messages == ["data: mounted"]


def test_following_misses_and_repeats_nothing_across_rotations(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MOST_BYTES", 600)
    history = Events(tmp_path, "a")
    history.add("old", "data", "")
    history.add("last", "data", "")
    following = history.follow(last=1)
    assert next(following)["kind"] == "last"
    for start in range(0, 15, 3):
        batch = [str(number) for number in range(start, start + 3)]
        for kind in batch:
            history.add(kind, "data", "")
        assert [next(following)["kind"] for _ in batch] == batch
