import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.mdata.protocol import MAX_LINE, GetV1, GetV2, Lines, MetadataError, Reply
from tests.standins.metadata import v1_reply, v2_reply

ID = b"1a2b3c4d"


def hear(exchange, *chunks):
    lines = Lines()
    replies = (exchange.hear(line) for chunk in chunks for line in lines.feed(chunk))
    return next(filter(None, replies), None)


def test_frames_are_those_of_the_platform():
    exchange = GetV2("sdc:brand", ID, shared=False)
    assert exchange.request == b"V2 25 5d1d53f9 1a2b3c4d GET c2RjOmJyYW5k\n"
    assert exchange.hear(b"V2 21 84be56c1 1a2b3c4d SUCCESS bHg=") == Reply(b"lx")


@given(st.binary() | st.text(".\na").map(str.encode), st.integers(0, 200))
def test_any_value_survives_however_the_stream_is_cut(value, cut):
    for exchange, wire in [
        (GetV2("key", ID, shared=False), v2_reply(ID, b"SUCCESS", value)),
        (GetV1("key"), v1_reply(b"SUCCESS", value)),
    ]:
        assert hear(exchange, wire[:cut], wire[cut:]) == Reply(value)


@given(st.binary(min_size=1), st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_frame_never_gives_another_value(value, place, inserted, removed):
    wire = v2_reply(ID, b"SUCCESS", value)
    place %= len(wire)
    damaged = wire[:place] + inserted + wire[place + removed :]
    with contextlib.suppress(MetadataError):
        assert hear(GetV2("key", ID, shared=True), damaged) in (None, Reply(value))


@given(st.sampled_from([b"", b"V2 ", b"V2 9 00000000 1a2b3c4d "]), st.binary())
def test_noise_is_a_printable_error(start, noise):
    with pytest.raises(MetadataError) as raised:
        hear(GetV2("key", ID, shared=False), start + noise + b"\n")
    assert str(raised.value).isprintable()


def test_somebody_elses_reply_is_passed_over():
    wire = v2_reply(b"00c0ffee", b"SUCCESS", b"theirs") + v2_reply(ID, b"NOTFOUND", b"")
    assert hear(GetV2("key", ID, shared=True), b"alf a line\nFAILURE\n" + wire) == Reply(None)


def test_an_endless_line_is_not_kept():
    lines = Lines()
    for _ in range(5):
        assert lines.feed(bytes(1 << 20)) == []
    assert [len(line) for line in lines.feed(b"\nnext\n")] == [MAX_LINE + 1, 4]
