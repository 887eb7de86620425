"""These are slow and need root, so only `make test-images` and `make test-deb` collect them."""

import os

import pytest

from tests.images.sandbox import Sandbox

if not os.environ.get("GUESTINIT_TEST_IMAGES"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def debian(tmp_path):
    """A stock Debian 12 with guestinit's libraries, and no guestinit."""
    with Sandbox("base", tmp_path) as sandbox:
        yield sandbox
