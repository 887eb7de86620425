"""A stored file opens whole after its types have gained fields at their ends."""

import json
from typing import NamedTuple, Optional

from guestinit.runtime.store import Store


class Place(NamedTuple):
    host: str
    port: int


class LaterPlace(NamedTuple):
    host: str
    port: int
    is_busy: bool = False


class Places(NamedTuple):
    by_name: dict[str, tuple[Optional[LaterPlace], ...]]


def test_a_record_is_written_by_position_and_may_gain_fields(tmp_path):
    store = Store(tmp_path, "boot")
    store.write("places", {"by_name": {"data": (Place("nas", 2049), None)}})
    assert json.loads((tmp_path / "places").read_text())["by_name"] == {
        "data": [["nas", 2049], None]
    }
    assert store.read("places", Places) == Places({"data": (LaterPlace("nas", 2049), None)})
