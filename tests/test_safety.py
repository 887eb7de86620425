"""The guard that keeps tests off the host. Events are only announced to it, never carried out."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from guestinit.inputs import settings

UNIX = SimpleNamespace(family=socket.AF_UNIX)
IPV4 = SimpleNamespace(family=socket.AF_INET)
IPV6 = SimpleNamespace(family=socket.AF_INET6)
ANNOUNCE = """
import sys, types
for event in [
    ("socket.connect", types.SimpleNamespace(family=2), ("192.0.2.1", 2049)),
    ("ctypes.dlsym", None, "umount2"),
    ("open", "/dev/ttyS1", "r", 0),
]:
    try:
        sys.audit(*event)
        print("allowed")
    except PermissionError:
        print("refused")
"""


@pytest.mark.parametrize(
    "event",
    [
        ("open", "/dev/ttyS1", None, os.O_RDWR),
        ("open", Path("/etc/guestinit/config.toml"), "r", 0),
        ("open", b"/var/lib/x/../guestinit/budget.json", "w", 0),
        ("os.mkdir", "/run/guestinit", 0o755, -1),
        ("os.rename", "/tmp/new", "/etc/guestinit/overrides.json", -1, -1),
        ("socket.connect", UNIX, "/native/.zonecontrol/metadata.sock"),
        ("socket.connect", IPV4, ("192.0.2.1", 2049)),
        ("socket.connect", IPV4, ("data.example.test", 2049)),
        ("socket.sendto", IPV6, ("2001:db8::1", 53, 0, 0)),
        ("socket.getaddrinfo", "data.example.test", 443, 0, 0, 0),
        ("socket.__new__", None, socket.AF_NETLINK, socket.SOCK_RAW, 12),
        ("subprocess.Popen", "mount", ["mount", "-t", "nfs"], None, None),
        ("subprocess.Popen", "guestinit", ["guestinit", "run"], None, {}),
        ("subprocess.Popen", "python", ["python", "-m", "guestinit", "run"], None, {}),
        ("ctypes.dlsym", None, "umount2"),
    ],
)
def test_the_host_is_out_of_reach(event):
    with pytest.raises(PermissionError, match="guard"):
        sys.audit(*event)


def test_loopback_and_stand_ins_are_in_reach(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    stand_in = tmp_path / "mount"
    stand_in.write_text("#!/bin/sh\necho pretending\n")
    stand_in.chmod(0o755)
    assert subprocess.check_output([stand_in]) == b"pretending\n"


def test_the_default_configuration_is_a_harmless_one():
    config = settings.load()
    assert config.metadata.transport == "none"
    assert config.dns.nameservers == (("127.0.0.1", 9),)
    assert config.state_dir.parent == config.run_dir.parent == config.path.parent
    assert config.path == Path(os.environ["GUESTINIT_CONFIG"])


def verdicts(*wrapper):
    return subprocess.check_output([*wrapper, sys.executable, "-c", ANNOUNCE], text=True).split()


def test_a_child_is_guarded_too():
    assert verdicts() == ["refused", "refused", "refused"]


@pytest.mark.downloads
def test_a_test_that_downloads_gets_the_network_and_no_more():
    assert verdicts() == ["allowed", "refused", "refused"]


def test_namespaces_free_the_network_and_mounts_but_not_the_serial_port():
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    assert verdicts(*unshare) == ["allowed", "allowed", "refused"]
