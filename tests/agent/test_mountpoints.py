"""A user's symlink leads root nowhere, whenever it is made."""

import os

import pytest

from guestinit.errors import GuestinitError
from guestinit.linux import libc
from guestinit.model import MountTable, Volume, Wanted
from guestinit.volumes import mountpoints

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs files of two owners")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "elsewhere/data").mkdir(parents=True)
    (home := tmp_path.resolve() / "home").mkdir()
    (home / "link").symlink_to(tmp_path / "elsewhere")
    return home


def resolve(home):
    volume = Volume("data", "192.0.2.1", "/data", f"{home}/link/data")
    return mountpoints.resolve(Wanted((volume,)), MountTable())


def test_roots_own_link_is_followed(home):
    assert resolve(home).volumes[0].mountpoint == f"{home.parent}/elsewhere/data"


@pytest.mark.parametrize(
    "doubt",
    [
        lambda home: os.lchown(home / "link", 1000, 1000),
        lambda home: os.chown(home, 1000, 1000),
        lambda home: os.chown(home.parent, 1000, 1000),
        lambda home: home.chmod(0o775),
    ],
    ids=["the link", "its folder", "a folder above", "a group's folder"],
)
def test_one_that_a_user_could_have_made_is_not(home, doubt):
    doubt(home)
    wanted = resolve(home)
    assert wanted.volumes == ()
    assert f"could have made {home}/link" in wanted.invalid[0].reason


def test_one_that_was_made_since_the_plan_gets_nothing_made_sealed_or_removed(home, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", lambda path: path)  # it came just after this check
    with pytest.raises(GuestinitError, match="cannot use"):
        mountpoints.prepare(None, f"{home}/link/new")
    for act in (lambda path: libc.set_immutable(path, False), mountpoints._remove):
        with pytest.raises(OSError):
            act(f"{home}/link/data")
    assert os.listdir(home / "link") == ["data"]
