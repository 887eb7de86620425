import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.mdata.protocol import MAX_LINE, Lines, MetadataError, v1_value, v2_request, v2_value
from tests.standins.metadata import v1_reply, v2_reply

ID = b"1a2b3c4d"


def lines(*chunks):
    splitter = Lines()
    return (line for chunk in chunks for line in splitter.feed(chunk))


def test_frames_are_those_of_the_platform():
    assert v2_request("sdc:brand", ID) == b"V2 25 5d1d53f9 1a2b3c4d GET c2RjOmJyYW5k\n"
    assert v2_value(lines(b"V2 21 84be56c1 1a2b3c4d SUCCESS bHg=\n"), ID, shared=False) == b"lx"


@given(st.binary() | st.text(".\na").map(str.encode), st.integers(0, 200))
def test_any_value_survives_however_the_stream_is_cut(value, cut):
    wire = v2_reply(ID, b"SUCCESS", value)
    assert v2_value(lines(wire[:cut], wire[cut:]), ID, shared=False) == value
    wire = v1_reply(b"SUCCESS", value)
    assert v1_value(lines(wire[:cut], wire[cut:])) == value


@given(st.binary(min_size=1), st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_frame_never_gives_another_value(value, place, inserted, removed):
    wire = v2_reply(ID, b"SUCCESS", value)
    place %= len(wire)
    damaged = wire[:place] + inserted + wire[place + removed :]
    with contextlib.suppress(MetadataError, StopIteration):  # the client would wait for more
        assert v2_value(lines(damaged), ID, shared=True) == value


@given(st.sampled_from([b"", b"V2 ", b"V2 9 00000000 1a2b3c4d "]), st.binary())
def test_noise_is_a_printable_error(start, noise):
    with pytest.raises(MetadataError) as raised:
        v2_value(lines(start + noise + b"\n"), ID, shared=False)
    assert str(raised.value).isprintable()


def test_somebody_elses_reply_is_passed_over():
    wire = v2_reply(b"00c0ffee", b"SUCCESS", b"theirs") + v2_reply(ID, b"NOTFOUND", b"")
    assert v2_value(lines(b"alf a line\nFAILURE\n" + wire), ID, shared=True) is None


def test_an_endless_line_is_not_kept():
    splitter = Lines()
    for _ in range(5):
        assert splitter.feed(bytes(1 << 20)) == []
    assert [len(line) for line in splitter.feed(b"\nnext\n")] == [MAX_LINE + 1, 4]
