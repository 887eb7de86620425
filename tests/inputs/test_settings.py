import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from guestinit.config import CloudApiSettings, Config, FollowSettings, MetadataSettings
from guestinit.errors import ConfigError, GuestinitError
from guestinit.inputs import overrides, settings, volumes
from guestinit.model import LOCAL

FULL = """\
brand = "lx"
state_dir = "/var/tmp/state"
[metadata]
transport = "unix:/tmp/Metadata.sock"
interval = 120
[dns]
nameservers = ["192.0.2.53", "127.0.0.1:5353", "2001:db8::53", "[::1]:54"]
cns_zone = "cns.example.test"
[cloudapi]
url = "https://cloudapi.example.test"
account = "acme"
key = "cloudapi.key"
[addresses]
enabled = true
[follow]
exclude = ["/net/*"]
[follow.names]
"192.0.2.10" = "nas.example.test"
[[volume]]
name = "data"
nfsvolume = "192.0.2.1:/a"
mountpoint = "/mnt/données"
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "config.toml").touch()
    return tmp_path / "config.toml"


def loaded(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return settings.load(path)


def test_settings_are_read(path):
    config = loaded(path, FULL)
    assert (config.brand, config.state_dir) == ("lx", Path("/var/tmp/state"))
    assert config.metadata == MetadataSettings("unix:/tmp/Metadata.sock", 120, 20, 30)
    assert config.dns.nameservers == (
        ("192.0.2.53", 53),
        ("127.0.0.1", 5353),
        ("2001:db8::53", 53),
        ("::1", 54),
    )
    key = path.with_name("cloudapi.key")
    assert config.cloudapi == CloudApiSettings("https://cloudapi.example.test", "acme", key)
    assert config.addresses_enabled
    assert config.follow == FollowSettings(False, ("/net/*",), {"192.0.2.10": "nas.example.test"})
    assert [entry.subject for entry in config.volumes] == [f"{path}:volume[0]"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(path, encoding):
    assert loaded(path, FULL.replace("\n", "\r\n"), encoding) == loaded(path, FULL)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ('brand = "lx"', 'Brand = " LX "'),
        ("state_dir", "state-dir"),
        ("/var/tmp/state", "/var/tmp/state/"),
        ("[metadata]", "[Metadata]"),
        ("unix:", "UNIX: "),
        ("120", '"120"'),
        ("120", '"2m"'),
        ('"192.0.2.53", "127', '"192.0.2.53, 127'),
        ("cns.example.test", "CNS.example.test."),
        ("https://cloudapi.example.test", "HTTPS://CloudAPI.example.test/"),
        ("true", '"yes"'),
        ('["/net/*"]', '"/net/*/"'),
        ('"192.0.2.10" =', "192.0.2.10 ="),
        ('"nas.example.test"', '" NAS.example.test. "'),
        ("[[volume]]", "[volume]"),
        ("nfsvolume", "NFSvolume"),
    ],
)
def test_what_people_type_equals_the_clean_form(path, clean, typed):
    assert clean in FULL
    assert loaded(path, FULL.replace(clean, typed)) == loaded(path, FULL)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('stratgy = "auto"', "did you mean strategy"),
        ("[metadata]\nintervall = 5", "did you mean interval"),
        ("[metdata]\ninterval = 5", "did you mean metadata"),
        ("[[volumes]]", "did you mean volume"),
        ("interval = 5", "interval belongs under [metadata]"),
        ('[dns]\nbrand = "lx"', "brand belongs above every [section]"),
        ('[[volume]]\nbrand = "lx"', "brand belongs above every [section]"),
        ('[[volume]]\nmountpiont = "/a"', "did you mean mountpoint"),
        ("[[addresses]]", "[[address]]"),
        ('[follow]\nexclude = ["net"]', "not an absolute path"),
        ('[follow.names]\n"192.0.2.1" = "192.0.2.2"', "needs a name"),
        ('[follow.names]\n"nas.test" = "192.0.2.2"', "nas.test"),
        ('[follow.forward]\n"192.0.2.1" = "192.0.2.2"', "needs a name"),
        ('[follow.forward]\n"192.0.2.0/24" = "nas.test"', "not an IP address"),
        ('[follow.forward]\n"192.0.2.1" = "nas.test:/data"', "nas.test:/data"),
        ('[follow.forward]\n"127.0.0.1" = "nas.test"', "cannot be forwarded"),
        ("[follow]\nforward = true", "must be a section"),
        ('[forward]\n"192.0.2.1" = "nas.test"', "belongs under [follow]"),
        ('volume = "data"', "[[volume]]"),
        ("[volume]\n[volume]", "[[volume]]"),
        ('brand = "bhyve"', "not one of auto, kvm"),
        ('brand = "lx"\nBRAND = "kvm"', "given twice"),
        ('```toml\nbrand = "lx"\n```', "backticks"),
        ("brand = lx", "text goes in quotes"),
        ("brand = \u201clx\u201d", "straight quotes"),
        ('state_dir = "/a\\u0000"', "control character"),
        ("[metadata]\nrefill = 0", "more than 0"),
        ("[metadata]\ninterval = nan", "number of seconds"),
        ("[metadata]\ninterval = true", "number of seconds"),
        ("[metadata]\ninterval = 1979-05-27", "number of seconds"),
        ("[metadata]\nburst = 2.5", "whole number"),
        ('[metadata]\ntransport = "/dev/ttyS1"', "serial:/PATH"),
        ('[dns]\nnameservers = ["dns.example.test"]', "not an IP address"),
        ('[dns]\nnameservers = ["192.0.2.1:0"]', "port"),
        ('[cloudapi]\nurl = "cloudapi.example.test"', "https://HOST"),
        ('[cloudapi]\naccount = "acme"', "also needs url and key"),
        ("[[address]]\n" * 33, "limit of 32"),
    ],
)
def test_an_error_names_the_file_and_the_cause(path, content, cause):
    with pytest.raises(ConfigError) as caught:
        loaded(path, content)
    assert str(caught.value).startswith(str(path))
    assert cause in str(caught.value)


def test_a_volume_may_carry_fields_of_its_owners(path):
    assert loaded(path, FULL + 'comment = "nightly"').volumes[0].fields["comment"] == "nightly"


def test_forwards_of_several_files_add_up(path):
    later = '[follow.forward]\n192.0.2.2 = "B.test."\n"[2001:DB8::1]" = "c.test"'
    (path.parent / "conf.d/later.toml").write_text(later)
    config = loaded(path, '[follow.forward]\n"192.0.2.1" = "a.test"\n"192.0.2.2" = "a.test"')
    expected = {"192.0.2.1": "a.test", "192.0.2.2": "b.test", "2001:db8::1": "c.test"}
    assert config.follow.forward == expected


def test_conf_d_wins_in_order_of_name_setting_by_setting(path):
    extras = {
        "20-b.toml": '[metadata]\nburst = 7\n[[volume]]\nname = "data"\nmountpoint = "/mnt/b"',
        "10-a.toml": "[metadata]\nburst = 5\nrefill = 9",
        "30-c.toml.bak": "not read",
        ".#20-b.toml": "not read",
    }
    for name, content in extras.items():
        (path.parent / "conf.d" / name).write_text(content)
    config = loaded(path, FULL)
    assert config.metadata == MetadataSettings("unix:/tmp/Metadata.sock", 120, 7, 9)
    (volume,) = volumes.merge([(LOCAL, config.volumes)], {}).volumes
    assert (volume.host, volume.mountpoint) == ("192.0.2.1", "/mnt/b")


def test_only_the_default_file_may_be_missing(tmp_path, monkeypatch):
    default = tmp_path / "etc" / "config.toml"
    monkeypatch.setattr(settings, "DEFAULT_PATH", default)
    monkeypatch.delenv("GUESTINIT_CONFIG", raising=False)
    assert settings.load(None) == Config(path=default)
    monkeypatch.setenv("GUESTINIT_CONFIG", str(tmp_path / "typo.toml"))
    with pytest.raises(ConfigError, match=r"cannot read .*typo.toml"):
        settings.load(None)


@pytest.fixture
def base(path):
    return loaded(path, 'state_dir = "state"')


def overrule(config):
    with overrides.editing(config) as asked:
        asked.pins["data"] = "192.0.2.9"
        asked.paused.add("logs")
        asked.relist("2001:db8::7", {"address": "2001:DB8:0::7/64"})


def take_back(config):
    with overrides.editing(config) as asked:
        asked.pins.clear()
        asked.resume([], [])
        asked.relist("2001:db8::7")


def rewrites(change, config):
    file = overrides.location(config.path)
    before = file.exists() and file.stat().st_ino
    change(config)
    return file.stat().st_ino != before


def test_overrides_reach_the_configuration_and_repeats_change_nothing(path, base):
    assert [rewrites(overrule, base) for _ in range(2)] == [True, False]
    config = settings.load(path)
    assert (config.pins, config.paused) == ({"data": "192.0.2.9"}, {"logs"})
    assert [entry.fields for entry in config.addresses] == [{"address": "2001:DB8:0::7/64"}]

    assert [rewrites(take_back, base) for _ in range(2)] == [True, False]
    assert settings.load(path) == base


def test_resuming_one_of_all_leaves_the_rest_paused(path, base):
    with overrides.editing(base) as asked:
        asked.paused.add("*")
    with overrides.editing(base) as asked:
        asked.resume(["a"], known=["a", "b"])
    assert settings.load(path).paused == {"b"}


def test_concurrent_changes_are_all_kept(path, base):
    def pin(number):
        with overrides.editing(base) as asked:
            asked.pins[f"v{number}"] = "192.0.2.9"

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(pin, range(16)))
    assert len(settings.load(path).pins) == 16


EMPTY = {"format": 1, "pins": {}, "paused": [], "addresses": []}


damaged = pytest.mark.parametrize(
    "damage",
    [
        "",
        '{"format": 1, "pi',
        "[" * 100_000,
        json.dumps({"format": 1}),
        json.dumps({**EMPTY, "format": 2}),
        json.dumps({**EMPTY, "pins": {"data": "-o"}}),
        json.dumps({**EMPTY, "paused": "data"}),
        json.dumps({**EMPTY, "addresses": [1]}),
    ],
    ids=range(8),
)


@damaged
def test_damaged_overrides_with_no_copy_are_reported_and_kept(path, base, damage, caplog):
    overrides.location(path).write_text(damage)
    assert "overrides.json are unknown" in settings.load(path).overrides_error
    assert settings.load(path).paused == {"*"}  # since any volume may have been

    with overrides.editing(base) as asked:
        asked.resume(["logs"], known=["data", "logs"])
    (kept,) = path.parent.glob("overrides.json.damaged.*")
    assert kept.read_text() == damage and kept.name in caplog.text
    assert settings.load(path) == base._replace(paused=frozenset({"data"}))


@damaged
def test_damaged_overrides_give_way_to_their_last_good_copy(path, base, damage):
    overrule(base)
    good = settings.load(path)
    overrides.location(path).write_text(damage)
    overrides.keep_copy(base)
    config = settings.load(path)
    assert "last good copy" in config.overrides_error
    assert config._replace(overrides_error=None) == good

    with overrides.editing(base):
        pass
    assert settings.load(path) == good


def test_the_copy_of_another_configurations_overrides_does_not_count(path, base):
    overrides.keep_copy(base._replace(path=path.parent / "trial/config.toml"))
    overrides.location(path).write_text("")
    assert settings.load(path).paused == {"*"}


def test_an_override_that_cannot_be_saved_is_an_error(path, base):
    overrides.location(path).mkdir()
    with pytest.raises(GuestinitError, match="cannot change"):
        overrule(base)
