"""`wait` on a volume that the mount table shows. The table is made up; the server is a socket."""

import socket
import struct
import threading
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from guestinit import brands, cli, status
from guestinit.model import Mount, MountTable


@pytest.fixture
def server():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        yield listener


@pytest.fixture
def wait(server, monkeypatch):
    def run(daemon, state="mounted"):
        mount = Mount("/mnt/data", "/data", "127.0.0.1", "0:50", port=server.getsockname()[1])
        volume = {"name": "data", "mountpoint": "/mnt/data", "state": state, "ready": True}
        brand = SimpleNamespace(observe=lambda: MountTable((mount,)), transport=lambda: "none")
        monkeypatch.setattr(brands, "load", lambda _: brand)
        monkeypatch.setattr(status, "current", lambda _: {"daemon": daemon, "volumes": [volume]})
        return CliRunner().invoke(cli.root, ["wait", "data", "--timeout", "0"])

    return run


def test_a_daemon_is_believed_and_a_pause_does_not_hold_a_service_up(wait):
    assert wait(daemon=True, state="paused").exit_code == 0


def test_with_no_daemon_a_mount_whose_server_is_dead_does_not_count(wait):
    result = wait(daemon=False)
    assert result.exit_code == 3
    assert "data is mounted from 127.0.0.1, but nothing serves NFS there" in result.output


def test_with_no_daemon_a_mount_whose_server_answers_does(wait, server):
    def answer_null():
        with server.accept()[0] as client:
            xid = client.recv(4096)[4:8]
            client.sendall(struct.pack(">I4s5I", 1 << 31 | 24, xid, 1, 0, 0, 0, 0))

    server.listen()
    threading.Thread(target=answer_null, daemon=True).start()
    assert wait(daemon=False).exit_code == 0
