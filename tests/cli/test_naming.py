"""A mountpoint serves wherever a volume is named."""

import json
import os
from functools import partial

import pytest
from click.testing import CliRunner

from guestinit import brands, cli
from guestinit.cli import common, driving
from guestinit.config import Config, Entry, FollowSettings
from guestinit.errors import ConfigError
from guestinit.inputs import settings
from tests.agent.world import Kernel, World
from tests.standins.disk import Disk


def test_every_command_takes_one_and_goes_by_the_name(guest):
    guest.publish(guest.volume("data"), guest.volume("logs"))
    path = guest.volume("data")["mountpoint"]
    # Before anything has read the metadata.
    assert guest.json(f"explain {path}", 3)["volume"]["name"] == "data"
    assert guest.json(f"check {path}/ 192.0.2.9", 3)["volume"] == "data"
    assert "\ndata is " in guest.run(f"wait {path} --timeout 0", 3).stderr
    assert "cannot remount data" in guest.run(f"remount {path}", 1).stderr

    assert "Paused data, logs." in guest.run(f"pause {path} logs data").stdout
    assert "Pinned data" in guest.run(f"pin {path} 192.0.2.9", 3).stdout
    stored = json.loads((guest.folder / "overrides.json").read_text())
    assert (stored["paused"], stored["pins"]) == (["data", "logs"], {"data": "192.0.2.9"})
    assert "Resumed data." in guest.run(f"resume {path}").stdout
    assert "Unpinned data." in guest.run(f"unpin {path}").stdout


def test_an_unknown_one_is_bad_usage_though_wait_waits_for_it(guest):
    guest.publish(guest.volume("data"))
    path = guest.volume("data")["mountpoint"]
    for line, code in ((f"explain {path}a", 2), ("pause /", 2), (f"wait {path}a --timeout 0", 3)):
        assert "no volume has the mountpoint" in guest.run(line, code).stderr


class Host:
    def __init__(self, folder, patch):
        self.folder, self.world = folder.resolve(), World()
        self.world.servers["192.0.2.10"] = {"/data": Disk()}
        self.config = Config(folder / "config.toml", "kvm", folder / "state", folder / "run")
        self.config = self.config._replace(follow=FollowSettings(enabled=True))
        brand = Kernel(self.config, self.world, True)
        patch.setattr(settings, "load", lambda _: self.config)
        patch.setattr(brands, "load", lambda _: brand)
        patch.setattr(brands, "machine", lambda _: brand.machine())

    def mount(self, path):
        self.world.attach(path, "192.0.2.10", "/data").host = "nas.example.test"

    def lists(self, name, path, **more):
        entry = Entry(name, {"name": name, "nfsvolume": "192.0.2.10:/data", "mountpoint": path})
        entry.fields.update(more)
        self.config = self.config._replace(volumes=(*self.config.volumes, entry))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.mark.parametrize("typed", ["/mnt/a", "/mnt/a/", "/mnt/a//", "//mnt//a/.", "/mnt/./a"])
def test_it_may_be_spelt_in_any_way_and_is_never_touched(host, monkeypatch, typed):
    host.mount("/mnt/a")
    touched = []

    def noting(real, path, *rest, **options):
        touched.append(os.path.normpath(str(path)).lstrip("/"))
        return real(path, *rest, **options)

    for name in ("stat", "lstat", "readlink", "open", "listdir", "scandir", "access"):
        monkeypatch.setattr(os, name, partial(noting, getattr(os, name)))
    assert common.names_of(host.config, [typed]) == ["mnt-a"]
    with pytest.raises(ConfigError, match="no volume has the mountpoint"):
        common.names_of(host.config, [f"{typed}/inside"])
    assert not [path for path in touched if path.startswith("mnt/a")]


def test_one_behind_a_symlink_is_known_by_either_path(host):
    (host.folder / "link").symlink_to("real")
    host.lists("data", f"{host.folder}/link/data")
    for way in ("link", "real"):
        assert common.names_of(host.config, [f"{host.folder}/{way}/data"]) == ["data"]


def test_one_that_two_entries_share_is_not_guessed_at(host):
    host.lists("data", "/mnt/a")
    host.lists("other", "/mnt/a", mode="sideways")
    with pytest.raises(ConfigError, match="data and other"):
        common.names_of(host.config, ["/mnt/a"])


def test_completion_offers_them(host):
    host.mount("/mnt/a")
    host.mount("/mnt/$(reboot)")
    context = cli.root.make_context("guestinit", ["explain"])
    volume = cli.root.get_command(context, "explain").params[0]
    for typed, offered in (("/m", "/mnt/a"), ("mnt-a", "mnt-a")):
        assert [each.value for each in volume.shell_complete(context, typed)] == [offered]


def test_explain_says_where_a_followed_mount_comes_from(host, monkeypatch):
    host.mount("/mnt/a")
    monkeypatch.setattr(driving, "inform", look_once)
    shown = CliRunner().invoke(cli.root, ["explain", "/mnt/a"], catch_exceptions=False).stdout
    assert shown.startswith("mnt-a is ") and "Somebody else mounted it" in shown
    assert "No source lists it" not in shown


def look_once(agent, _):
    """Plans, and asks neither DNS nor a server."""
    agent.sources.poll = agent.prober.ask = lambda *_: False
    while not agent.step(act=False):
        agent.wait(0)
