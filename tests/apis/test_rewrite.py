import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.operator.rewrite import replace_sources, rewrite
from guestinit.operator.vmapi import Guest
from guestinit.operator.volapi import Stored

KEY = "guestinit:volumes"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('"\\,:[]{}é\nx', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["nfsvolume", "name", '"', ":"]), inner, max_size=3)
    ),
    max_leaves=8,
)


def rewritten(text, address="192.0.2.11", **platform):
    volume = Stored("owner", "data", "ready", address, "/exports/data", frozenset())
    guest = Guest("vm", "owner", "running", {KEY: text, **platform})
    return rewrite(guest, lambda owner, name: [volume] if name == "data" else [])


@pytest.mark.parametrize(
    "text",
    [
        '[{"name":"data","nfsvolume":"@"}]',
        '\ufeff {\r\n\t"NfsVolume " : "@",\r\n\t"NAME": " data ", "mountpoint": "/é"\r\n}\r\n',
        '[7, "a,b", [1, 2], {"name": "data", "nfs\\u0076olume": "@", "n": 1e999, "m": 0.10}]',
        '[{"x": {"nfsvolume": "kept", "y": [1, 2]}, "name": "data", "nfsvolume": "@"}]',
        '[{"name": "data", "nfsvolume": "@", "NFSVOLUME": "@", "a": 1, "a": 2}]',
        '[{"name": "other", "nfsvolume": "192.0.2.10:/exports/data"}, '
        '{"note": "nfsvolume", "name": "data", "nfsvolume": "@"}]',
    ],
)
def test_nothing_but_the_address_changes(text):
    result = rewritten(text.replace("@", "192.0.2.10:/exports/data"))
    assert result.texts == {KEY: text.replace("@", "192.0.2.11:/exports/data")}


@pytest.mark.parametrize(
    "source",
    [
        "data.svc.example.test:/exports/data",
        "192.0.2.10:/srv/my-own-server",
        "192.0.2.10:/exports/database",
        " 192.0.2.11:/exports/data/ ",
        None,
    ],
)
def test_names_other_servers_and_other_spellings_are_left(source):
    result = rewritten(json.dumps([{"name": "data", "nfsvolume": source}]))
    assert (result.texts, result.problems) == ({}, [])


def test_a_subdirectory_is_kept_and_ipv6_gets_brackets():
    text = '{"name": "data", "nfsvolume": "192.0.2.10:/exports/data/home"}'
    assert rewritten(text, "2001:db8::1").changes[0].new == "[2001:db8::1]:/exports/data/home"


def test_an_owners_override_of_a_provisioned_volume_is_left():
    listing = '[{"name": "data", "nfsvolume": "%s:/exports/data"}]'
    result = rewritten(listing % "198.51.100.9", **{"sdc:volumes": listing % "192.0.2.10"})
    assert result.texts == {"sdc:volumes": listing % "192.0.2.11"}


def test_a_value_is_not_pushed_past_the_size_that_the_guest_accepts():
    result = rewritten('{"name": "data", "nfsvolume": "192.0.2.1:/exports/data"}'.ljust(2**20))
    assert not result.texts
    assert "1 MiB" in result.problems[0].message


@given(st.lists(JSON, max_size=4), JSON, st.integers(0, 4), st.sampled_from([None, 1]))
def test_editing_the_text_equals_editing_the_document(entries, extra, at, indent):
    def document(source):
        entry = {"extra": extra, "nfsvolume": source}
        return json.dumps([*entries[:at], entry, *entries[at:]], indent=indent)

    assert replace_sources(document("old"), {min(at, len(entries)): "new"}) == document("new")


@given(JSON.map(json.dumps) | st.text())
def test_no_value_of_a_tenants_raises_or_is_rewritten_by_accident(text):
    assert not rewritten(text).texts
