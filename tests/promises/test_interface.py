"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.promises import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("kind", RELEASED)
def test_every_released_name_is_still_offered(kind):
    assert set(RELEASED[kind]) - set(surface.names()[kind]) == set()
