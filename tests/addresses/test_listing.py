"""Lists of addresses, as people write them."""

import contextlib
import json
from ipaddress import ip_address, ip_interface

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guestinit.addresses import listing, placement
from guestinit.addresses.model import Floating
from guestinit.config import Entry
from guestinit.inputs.text import InputError
from tests.addresses.namespaces import listed

V4 = "198.51.100.7/24"
IP = ip_address("198.51.100.7")
MAC = "02:08:20:5a:10:01"


@pytest.mark.parametrize(
    "written",
    [
        {"address": V4, "mac": MAC},
        {" Address ": " 198.51.100.7 / 24 ", "MAC": "02-08-20-5A-10-01", "Kind": "FLOATING"},
        {"address": "198.51.100.7/255.255.255.0", "mac": "2:8:20:5a:10:1", "note": "web"},
        {"address": "198.51.100.7/24/", "mac": "0208.205a.1001", "gateway": "", "interface": None},
    ],
)
def test_spellings_give_the_same_entry(written):
    found = listing.read("\ufeff" + json.dumps(written) + "\r\n", ())
    assert found == listing.Listing({IP: Floating(ip_interface(V4), mac=MAC)})


@pytest.mark.parametrize(
    ("written", "meant"),
    [("198.51.100.7", "198.51.100.7/32"), ("[2001:DB8:0::7]/64", "2001:db8::7/64")],
)
def test_addresses_are_normalised(written, meant):
    assert str(listing.address(written)) == meant


@pytest.mark.parametrize(
    ("fields", "cause", "is_named"),
    [
        ({"address": None}, "has no address", False),
        ({"address": 7}, "must be a string", False),
        ({"address": "web.example.test"}, "not an IP address", False),
        ({"address": "198.051.100.7/24"}, "leading zero", False),
        ({"address": "127.0.0.2/8"}, "cannot be a host's", False),
        ({"address": "224.0.0.1/24"}, "cannot be a host's", False),
        ({"address": "fe80::7/64"}, "link-local", True),
        ({"address": "198.51.100.7/2"}, "from 8 to 32", True),
        ({"address": "198.51.100.7/33"}, "from 8 to 32", True),
        ({"address": "198.51.100.0/24"}, "whole subnet", True),
        ({"address": "198.51.100.255/24"}, "whole subnet", True),
        ({"kind": "elastic"}, "not one of floating, ephemeral", True),
        ({"mac": "02:08:20:5a:10"}, "not a MAC", True),
        ({"interface": "../all"}, "not the name of an interface", True),
        ({"interface": "-t"}, "not the name of an interface", True),
        ({"gateway": "2001:db8::1"}, "not an IPv4 address", True),
        ({"gateway": "198.51.100.7"}, "the address itself", True),
    ],
)
def test_a_bad_entry_is_named_and_stops_no_other(fields, cause, is_named):
    found = listing.read(listed("192.0.2.7/24", {"address": V4, **fields}), ())
    assert list(found.wanted) == [ip_address("192.0.2.7")]
    (problem,) = found.problems
    assert problem.subject == "guestinit:addresses[1]"
    assert cause in problem.message
    # Either way, what the entry had attached is protected.
    assert (bool(found.invalid), found.complete) == (is_named, is_named)


def test_a_repeat_is_harmless_and_a_contradiction_is_not():
    assert listing.read(listed(V4, V4), ()) == listing.read(listed(V4), ())
    found = listing.read(listed(V4, "198.51.100.7/25"), ())
    assert (found.wanted, list(found.invalid)) == ({}, [IP])


def test_a_local_entry_replaces_the_one_in_metadata():
    local = [Entry("config.toml", {"address": "198.51.100.7/25"})]
    found = listing.read(listed({"address": V4, "mac": "bad"}), local)
    assert (found.wanted, found.invalid) == ({IP: Floating(ip_interface("198.51.100.7/25"))}, {})


def test_the_limits_hold_for_each_list_and_for_both_together():
    many = [f"192.0.2.{n}/24" for n in range(1, 33)]
    ephemeral = [{"address": address, "kind": "ephemeral"} for address in (V4, many[0])]
    assert len(listing.read(listed(ephemeral[1], *many[1:]), ()).wanted) == 32
    for text, local, limit in [
        (listed(*many, V4), [], 32),
        (listed(*many), [{"address": V4}], 32),
        (listed(*ephemeral), [], 1),
        (listed(ephemeral[0]), [ephemeral[1]], 1),
    ]:
        with pytest.raises(InputError, match=f"limit of {limit}$"):
            listing.read(text, [Entry("config.toml", fields) for fields in local])


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=8)
    | st.sampled_from([V4, MAC, "198.51.100.7/\x1b[2J"])
    | st.builds("{}/{}".format, st.ip_addresses(), st.integers(-1, 130)),
    lambda values: st.lists(values, max_size=2),
    max_leaves=3,
)
NAMES = ["address", "kind", "mac", "interface", "gateway", "ip", "ips", "allowed_ips", "netmask"]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(NAMES), VALUES), max_size=3))
def test_any_list_is_read_or_refused_in_printable_words(entries):
    assert len(placement.read_nics(json.dumps(entries))) == len(entries)
    with contextlib.suppress(InputError):
        found = listing.read(json.dumps(entries), ())
        assert all(problem.message.isprintable() for problem in found.problems)
        assert all(status["address"].isprintable() for status in found.invalid.values())
        for entry in found.wanted.values():
            assert listing.parse({k: str(v) for k, v in entry._asdict().items() if v}) == entry
