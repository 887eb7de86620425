"""The client against the stand-in host, over a real socket and a real terminal."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
import tty
from pathlib import Path

import pytest

from guestinit.mdata.client import connect
from guestinit.mdata.protocol import MAX_VALUE, MetadataError, TooLargeError
from tests.standins.metadata import MetadataHost

PATIENT = 30
OTHER_CLIENT = Path(__file__).with_name("other_client.py")
HOLD_LOCK = (
    "import fcntl,sys; f=open(sys.argv[1],'w'); fcntl.lockf(f,2); print(flush=True); input()"
)


@pytest.fixture
def host():
    with MetadataHost({"key": "value", "empty": "", "other": "x" * 300}) as host:
        yield host


@pytest.fixture
def serial(host):
    master, slave = os.openpty()
    tty.setraw(slave)
    ours, theirs = socket.socketpair()
    host.serve(theirs)

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := os.read(source, 4096):
                while data:
                    data = data[os.write(sink, data) :]

    ends = [(master, ours.fileno()), (ours.fileno(), master)]
    wires = [threading.Thread(target=carry, args=each, daemon=True) for each in ends]
    for wire in wires:
        wire.start()
    yield f"serial:{os.ttyname(slave)}"
    host.close()
    while select.select([slave], [], [], 0.05)[0]:
        os.read(slave, 1 << 16)
    os.close(slave)
    for wire in wires:
        wire.join(PATIENT)
    os.close(master)
    ours.close()


@pytest.fixture
def unix(host, tmp_path):
    host.serve_unix(tmp_path / "s")
    return f"unix:{tmp_path}/s"


@pytest.fixture(params=["unix", "serial"])
def transport(request):
    return request.getfixturevalue(request.param)


def get(transport, key="key", timeout=PATIENT):
    with connect(transport, timeout) as client:
        return client.get(key)


@pytest.mark.parametrize("v1_only", [False, True])
def test_present_empty_and_missing_keys_differ(host, transport, v1_only):
    host.v1_only = v1_only
    with connect(transport, PATIENT) as client:
        assert [client.get(key) for key in ("key", "empty", "gone")] == [b"value", b"", None]
    assert host.requests == ["key", "empty", "gone"]


@pytest.mark.parametrize("v1_only", [False, True])
def test_a_value_past_the_limit_spoils_no_other(host, transport, v1_only):
    host.v1_only = v1_only
    host.values.update(most="x" * MAX_VALUE, more="x" * (MAX_VALUE + 1), huge="x" * (2 << 20))
    with connect(transport, PATIENT) as client:
        assert len(client.get("most")) == MAX_VALUE
        for key in ("more", "huge"):
            with pytest.raises(TooLargeError, match="1 MiB"):
                client.get(key)
        assert client.get("key") == b"value"


@pytest.mark.parametrize(
    ("fault", "setting", "cause"),
    [
        ("silent", True, "no reply within"),
        ("drip", 0.1, "reply within"),
        ("failure", True, "FAILURE"),
        ("garbage", b"<html>\x1b[2J\n", "not a V2 frame|no complete reply"),
    ],
)
def test_a_faulty_host_gives_an_error_and_later_an_answer(host, transport, fault, setting, cause):
    healthy = getattr(host, fault)
    setattr(host, fault, setting)
    with pytest.raises(MetadataError, match=cause):
        get(transport, timeout=0.5 if fault != "failure" else PATIENT)
    setattr(host, fault, healthy)
    assert get(transport) == b"value"


def test_a_large_value_may_take_longer_than_the_timeout(host, serial):
    host.values["key"] = "x" * MAX_VALUE
    host.drip, host.piece = 0.01, 4096  # over three seconds
    assert len(get(serial, timeout=2)) == MAX_VALUE


def test_a_reset_is_an_error(host, unix):
    host.hang_up = True
    with pytest.raises(MetadataError, match="closed"):
        get(unix)


def test_a_plain_file_is_not_written_to(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(MetadataError, match="not a working serial port"):
        get(f"serial:{tmp_path}/file")
    assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize("v1_only", [False, True])
@pytest.mark.parametrize("left", [b"V2 25 5d1d", b"NEGOT", b"GET other", b"NEGOTIATE V2\n"])
def test_what_a_killed_client_wrote_does_no_harm(host, serial, left, v1_only):
    host.v1_only = v1_only
    port = os.open(serial.removeprefix("serial:"), os.O_WRONLY | os.O_NOCTTY)
    os.write(port, left)
    os.close(port)
    assert get(serial) == b"value"


def test_the_wait_for_the_lock_is_bounded_and_leaves_one_thread_at_most(host, serial):
    command = [sys.executable, "-c", HOLD_LOCK, serial.removeprefix("serial:")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        threads = threading.active_count()
        for _ in range(3):
            with pytest.raises(MetadataError, match="lock"):
                get(serial, timeout=0.1)
        assert threading.active_count() <= threads + 1
        assert host.requests == []
        holder.communicate(b"\n")
    assert get(serial) == b"value"


def test_it_shares_the_port_with_a_client_that_is_killed_in_mid_reply(host, serial):
    host.drip, host.piece = 0.002, 16
    for _ in range(8):
        with subprocess.Popen([sys.executable, OTHER_CLIENT, serial.split(":")[1]]) as other:
            try:
                for _ in range(3):
                    assert get(serial) == b"value"
                    asked, deadline = len(host.requests), time.monotonic() + PATIENT
                    while "other" not in host.requests[asked:]:
                        assert time.monotonic() < deadline, "the port was never given back"
                        time.sleep(0.001)
            finally:
                other.kill()  # its reply has only begun to drip
        assert get(serial) == b"value"
