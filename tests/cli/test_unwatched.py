"""`status` with no daemon. The kernel is in memory, and each server is a socket."""

import json
import socket
import struct
import threading
from contextlib import ExitStack, suppress

import pytest
from click.testing import CliRunner

from guestinit import brands, cli
from guestinit.config import Config, Entry
from guestinit.inputs import settings
from guestinit.model import Mount, MountTable, Options, Route
from guestinit.nfs import rpc
from guestinit.status import current, published
from tests.agent.world import Kernel, World
from tests.cli.schemas import validate

HERE, BEFORE = "127.0.0.1", "127.0.0.2"


class Host:
    def __init__(self, folder, patch, stack):
        self.config = Config(folder / "config.toml", "kvm", folder / "state", folder / "run")
        self.folder, self.mounts, self._stack = folder.resolve(), [], stack
        self.brand = Kernel(self.config, World(), True)
        self.brand.observe = lambda: MountTable(tuple(self.mounts))
        patch.setattr(settings, "load", lambda _: self.config)
        patch.setattr(brands, "load", lambda _: self.brand)
        patch.setattr(brands, "machine", lambda _: self.brand.machine())

    def server(self, kind="well"):
        listener = self._stack.enter_context(socket.socket())
        listener.bind((HERE, 0))
        if kind != "closed":
            listener.listen()
        if kind == "well":
            threading.Thread(target=answer_null, args=[listener], daemon=True).start()
        return listener.getsockname()[1]

    def mount(self, name, port, **fields):
        path = f"{self.folder}/{name}"
        entry = Entry(name, {"name": name, "nfsvolume": f"{HERE}:/{name}", "mountpoint": path})
        self.config = self.config._replace(volumes=(*self.config.volumes, entry))
        mount = Mount(path, f"/{name}", HERE, f"0:{len(self.mounts)}", port=port)
        self.mounts.append(mount._replace(**fields))

    def publish(self, daemon):
        published.write(self.config, self.brand.machine(), current(self.config), daemon)

    def status(self):
        result = CliRunner().invoke(cli.root, ["status", "--json"], catch_exceptions=False)
        report = validate("status", json.loads(result.stdout))
        assert result.exit_code == {"ok": 0, "degraded": 3}[report["health"]]
        return result.exit_code, report


def answer_null(listener):
    with suppress(OSError):
        while True:
            with listener.accept()[0] as client:
                xid = client.recv(4096)[4:8]
                client.sendall(struct.pack(">I4s5I", 1 << 31 | 24, xid, 1, 0, 0, 0, 0))


@pytest.fixture
def host(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield Host(tmp_path, monkeypatch, stack)


def test_mounts_that_answer_and_need_no_daemon_are_well(host):
    port = host.server()
    host.mount(
        "plain", port, first_address=HERE, route=Route("redirect", f"redirected from {HERE}", HERE)
    )
    host.mount(
        "repointed", port, first_address=BEFORE, route=Route("repoint", f"moved from {BEFORE}")
    )
    host.mount("relayed", port, first_address=BEFORE, route=Route("relay"))
    host.mount("udp", host.server("closed"), options=Options(False, obstacle="it uses UDP"))
    assert host.status()[0] == 0


@pytest.mark.parametrize("kind", ["closed", "mute"])
def test_each_mount_of_a_dead_server_is_unreachable_whatever_the_daemon_last_saw(host, kind):
    dead = host.server(kind)
    for name, port in {"a": dead, "b": host.server(), "c": dead}.items():
        host.mount(name, port)
    host.publish(daemon=False)
    code, report = host.status()
    seen = [(volume["state"], volume["ready"]) for volume in report["volumes"]]
    assert (code, seen) == (3, [("unreachable", False), ("mounted", True), ("unreachable", False)])
    assert HERE in report["volumes"][0]["reason"] and "daemon" in report["volumes"][0]["next"]


def test_a_mount_that_the_daemon_had_yet_to_ask_about_is_ready_if_it_answers(host):
    host.mount("data", host.server())
    last = current(host.config)
    last["volumes"][0]["ready"] = False
    published.write(host.config, host.brand.machine(), last, False)
    assert host.status()[1]["volumes"][0]["ready"]


def test_a_call_that_never_ends_does_not_hold_it_up(host, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(rpc, "connect", lambda *_: released.wait())
    monkeypatch.setattr("guestinit.status.unwatched.LONGEST_WAIT", 0.05)
    host.mount("data", host.server())
    try:
        assert host.status()[1]["volumes"][0]["state"] == "unreachable"
    finally:
        released.set()


@pytest.mark.parametrize(
    ("route", "why"),
    [(Route("redirect", via=BEFORE), "firewall"), (Route(condition="torn"), "not finished")],
)
def test_a_mount_that_depends_on_the_daemon_needs_attention_without_it(host, route, why):
    host.mount("data", host.server(), route=route)
    code, report = host.status()
    (problem,) = report["problems"]
    assert (code, problem["subject"]) == (3, "data") and why in problem["message"]
    host.publish(daemon=True)
    assert host.status()[0] == 0


def test_so_does_one_whose_redirect_has_gone_though_the_old_address_answers(host):
    host.mount("data", host.server(), address=BEFORE)
    host.publish(daemon=False)
    host.mounts = [host.mounts[0]._replace(address=HERE)]
    code, report = host.status()
    assert code == 3 and f"last seen at {BEFORE}" in report["problems"][0]["message"]


def test_a_running_daemon_is_believed(host):
    host.mount("data", host.server("closed"))
    host.publish(daemon=True)
    assert host.status()[0] == 0
