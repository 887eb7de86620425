import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guestinit.inputs import paths, volumes
from guestinit.inputs.text import load_objects
from guestinit.model import LOCAL, OWNER_KEY, PIN, Hooks, Volume, Wanted

PLATFORM = "sdc:volumes"
DATA = {"name": "data", "nfsvolume": "nfs.example.test:/exports/data", "mountpoint": "/mnt/data"}
LOGS = {"name": "logs", "nfsvolume": "192.0.2.10:/exports/logs", "mountpoint": "/mnt/logs"}
CLEAN = Volume("data", "nfs.example.test", "/exports/data", "/mnt/data", origin=OWNER_KEY)


def merged(platform=(), owner=(), local=(), pins=None):
    lists = {PLATFORM: platform, OWNER_KEY: owner, LOCAL: local}
    layers = [
        (key, load_objects(key, value if isinstance(value, str) else json.dumps(value)))
        for key, value in lists.items()
    ]
    return volumes.merge(layers, pins or {})


@pytest.mark.parametrize(
    "written",
    [
        DATA,
        "\ufeff" + json.dumps([DATA], indent=1).replace("\n", "\r\n"),
        [{f" {key.upper()} ": f"  {value}\xa0" for key, value in DATA.items()}],
        [{**DATA, "nfsvolume": "NFS.Example.Test.:/exports/data/"}],
        [{**DATA, "nfsvolume": "nfs.example.test : //exports//data"}],
        [{**DATA, "mountpoint": "//mnt/./data/"}],
        [{**DATA, "mode": "RW", "type": "TritonNFS"}],
        [{**DATA, "mode": "", "type": None, "options": ""}],
        [{**DATA, "readonly": False, "options": ["defaults", "_netdev", "rw"]}],
        [{**DATA, "comment": {"by": ["anyone"]}, "size": 10**60}],
        [DATA, DATA],
    ],
)
def test_what_people_type_equals_the_clean_form(written):
    assert merged(owner=written) == Wanted((CLEAN,))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"readonly": True}, {"mode": "ro"}),
        ({"read_only": "Yes"}, {"mode": "ro"}),
        ({"options": "ro,hard"}, {"mode": "ro", "options": ("hard",)}),
        ({"options": ["NFSvers = 4.1", "nconnect=04, "]}, {"options": ("vers=4.1", "nconnect=4")}),
        ({"options": "vers=4,minorversion=1,tcp"}, {"options": ("vers=4.1", "proto=tcp")}),
        ({"options": "llock,nolock"}, {"options": ("nolock",)}),
        ({"mountpoint": "/mnt/Mes données"}, {"mountpoint": "/mnt/Mes données"}),
        ({"mountpoint": "/mnt/共有\u3000データ"}, {"mountpoint": "/mnt/共有\u3000データ"}),
        ({"mountpoint": "/etcetera"}, {"mountpoint": "/etcetera"}),
        ({"mountpoint": "/var/lib/mysql"}, {"mountpoint": "/var/lib/mysql"}),
        ({"nfsvolume": "[2001:DB8:0::1]:/"}, {"host": "2001:db8::1", "export": "/"}),
        ({"nfsvolume": "[::ffff:192.0.2.1]:/a"}, {"host": "192.0.2.1", "export": "/a"}),
    ],
)
def test_fields_are_normalised(written, meant):
    assert merged(owner=[{**DATA, **written}]) == Wanted((CLEAN._replace(**meant),))


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"mountpoint": "/etc"}, "mountpoint /etc is a system directory"),
        ({"mountpoint": "/mnt/../etc/"}, "mountpoint /etc is a system directory"),
        ({"mountpoint": "//"}, "mountpoint / is a system directory"),
        ({"mountpoint": "/usr/local/bin"}, "inside a system directory"),
        ({"mountpoint": "/native/usr"}, "inside a system directory"),
        ({"mountpoint": "/mnt/a/../b"}, '".."'),
        ({"mountpoint": "mnt/data"}, "not an absolute path"),
        ({"mountpoint": "/mnt/a\nb"}, "control character"),
        ({"mountpoint": "/mnt/\x1b[2J"}, "control character"),
        ({"mountpoint": "/mnt/\ud800"}, "control character"),
        ({"mountpoint": "/" + "é" * 128}, "too long"),
        ({"mountpoint": 7}, "must be a string"),
        ({"mountpoint": None, "mountpiont": "/a"}, "mountpoint is missing"),
        ({"MountPoint": "/mnt/other"}, "given twice"),
        ({"nfsvolume": " "}, "blank"),
        ({"nfsvolume": "192.0.2.1"}, "HOST:/PATH"),
        ({"nfsvolume": "nfs://a/b"}, "URL"),
        ({"nfsvolume": "2001:db8::1:/a"}, "brackets"),
        ({"nfsvolume": "192.0.2.1:2049:/a"}, "port=N"),
        ({"nfsvolume": "192.0.2.010:/a"}, "leading zero"),
        ({"nfsvolume": "192.0.2:/a"}, "not an IP address"),
        ({"nfsvolume": "0x7f000001:/a"}, "not an IP address"),
        ({"nfsvolume": "0.0.0.0:/a"}, "cannot be a server"),
        ({"nfsvolume": "-o:/a"}, "not a DNS name"),
        ({"nfsvolume": "a:/b,c:/d"}, "comma"),
        ({"nfsvolume": "a:/b - /etc nfs"}, "space"),
        ({"mode": "write"}, "not one of rw, ro"),
        ({"mode": "rw", "readonly": True}, "disagree"),
        ({"mode": "rw", "options": "ro"}, "disagree"),
        ({"readonly": "maybe"}, "true or false"),
        ({"type": "cifs"}, "type"),
        ({"options": "addr=192.0.2.9"}, "may not hold addr"),
        ({"options": "suid"}, "only in local configuration"),
        ({"options": "proto=udp"}, "one of tcp"),
        ({"options": "nconect=4"}, "did you mean nconnect"),
        ({"options": "nconnect=17"}, "from 1 to 16"),
        ({"options": "vers=3 -o suid"}, "vers is one of"),
        ({"options": "vers=3,nfsvers=4"}, "contradict"),
        ({"options": "hard,soft"}, "contradict"),
        ({"options": {"vers": 3}}, "must be a string"),
    ],
)
def test_a_bad_entry_is_named_and_stops_no_other(written, cause):
    wanted = merged(owner=[LOGS, {**DATA, **written}])
    (problem,) = wanted.problems
    assert problem.subject == f"{OWNER_KEY}[1]"
    assert cause in problem.message and problem.message.isprintable()
    assert [volume.name for volume in wanted.volumes] == ["logs"]
    assert [(bad.name, bad.reason) for bad in wanted.invalid] == [("data", problem.message)]
    assert wanted.complete


@pytest.mark.parametrize(
    "entry", [7, None, [], {}, {"nmae": "a"}, {"name": "a b"}, {"name": "é"}, {"name": "a" * 257}]
)
def test_an_entry_with_no_usable_name_makes_the_list_incomplete(entry):
    wanted = merged(owner=[entry, DATA])
    assert (wanted.volumes, wanted.complete) == ((CLEAN,), False)
    assert [problem.subject for problem in wanted.problems] == [f"{OWNER_KEY}[0]"]


def test_stronger_sources_win_field_by_field():
    platform = [{**DATA, "mode": "ro", "type": "tritonnfs"}]
    owner = [{"name": "data", "nfsvolume": "198.51.100.9:/exports/data"}]
    local = [{"name": "data", "options": "vers=3"}]
    moved = CLEAN._replace(host="198.51.100.9", mode="ro", options=("vers=3",))
    assert merged(platform, owner, local).volumes == (moved,)
    pinned = merged(platform, owner, local, {"data": "192.0.2.5", "gone": "192.0.2.6"})
    assert [(v.host, v.origin, v.unpinned()) for v in pinned.volumes] == [("192.0.2.5", PIN, moved)]


def test_a_stronger_source_can_mend_a_field_that_the_owner_cannot_edit():
    platform = [{**DATA, "mountpoint": "/etc", "readonly": True}]
    owner = [{"name": "data", "mountpoint": "/mnt/data", "mode": "rw"}]
    assert merged(platform, owner) == Wanted((CLEAN._replace(origin=PLATFORM),))


def test_a_bad_override_does_not_fall_back_to_the_old_address():
    wanted = merged([DATA], [{"name": "data", "nfsvolume": ""}])
    assert wanted.volumes == ()
    assert [(bad.name, bad.mountpoint) for bad in wanted.invalid] == [("data", "/mnt/data")]


def test_one_name_twice_in_a_list_is_ambiguous():
    wanted = merged(owner=[DATA, {**DATA, "mountpoint": "/mnt/b"}, DATA])
    assert wanted.volumes == ()
    assert f"also in {OWNER_KEY}[0], with another mountpoint" in wanted.problems[0].message


def test_modes_that_disagree_before_the_name_is_given_are_that_volumes_fault():
    (invalid,) = merged(owner=[{"mode": "rw", "readonly": True, **DATA}]).invalid
    assert invalid.name == "data" and "disagree" in invalid.reason


def test_the_first_volume_keeps_a_contested_mountpoint():
    wanted = merged([LOGS], [{**DATA, "mountpoint": "/mnt/logs/"}])
    assert [volume.name for volume in wanted.volumes] == ["logs"]
    assert wanted.invalid[0].reason == "mountpoint /mnt/logs is already that of logs"


def test_hooks_come_from_local_configuration_only():
    hooks = {"stop": "svcadm disable -s 'my app'", "start": ["true"], "hook_timeout": "2m"}
    assert merged(owner=[{**DATA, **hooks}]).volumes == (CLEAN,)
    (volume,) = merged(owner=[DATA], local=[{"name": "data", **hooks}]).volumes
    assert volume.hooks == Hooks(("svcadm", "disable", "-s", "my app"), ("true",), 120)
    assert "not run by a shell" in merged(local=[{**DATA, "stop": "a && b"}]).invalid[0].reason


def test_the_limit_on_volumes_holds_across_sources():
    many = [{**LOGS, "name": f"v{n}", "mountpoint": f"/mnt/{n}"} for n in range(1024)]
    wanted = merged(many, [DATA])
    assert len(wanted.volumes) == 1024
    assert "limit of 1,024" in wanted.invalid[0].reason


def test_a_resolved_path_can_be_checked_again():
    assert paths.mountpoint("/srv/data") == "/srv/data"
    with pytest.raises(paths.InputError, match="/run is a system directory"):
        paths.mountpoint("/run")


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text("a/.:[]1,= \n\x1b\ud800", max_size=12),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(volumes.FIELDS), VALUES, max_size=2))
def test_any_entry_is_a_volume_in_normal_form_or_a_printable_problem(fields):
    wanted = merged(local=[{**DATA, **fields}])
    assert len(wanted.volumes) + len(wanted.problems) == 1
    assert all(problem.message.isprintable() for problem in wanted.problems)
    for volume in wanted.volumes:
        again = {key: getattr(volume, key) for key in (*DATA, "mode", "options")}
        assert merged(local=[again]).volumes == (volume._replace(hooks=None),)
