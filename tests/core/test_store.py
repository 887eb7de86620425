"""A stored file keeps its shape, whatever becomes of the types in memory."""

import json
from typing import NamedTuple, Optional

from guestinit.runtime.store import Store, recast


class Place(NamedTuple):
    port: int
    is_busy: bool = False
    host: str = ""


class Places(NamedTuple):
    by_name: dict[str, tuple[Optional[Place], ...]]


class StoredPlace(NamedTuple):
    host: str
    port: int


class Stored(NamedTuple):
    by_name: dict[str, tuple[Optional[StoredPlace], ...]]


def test_a_record_is_copied_by_name_and_written_in_its_files_order(tmp_path):
    store = Store(tmp_path, "boot")
    store.write("places", recast(Places({"data": (Place(2049, True, "nas"), None)}), Stored))
    assert json.loads((tmp_path / "places").read_text())["by_name"] == {
        "data": [["nas", 2049], None]
    }
    stored, _ = store.read("places", Stored).by_name["data"]
    assert recast(stored, Place, is_busy=False) == Place(port=2049, host="nas")
