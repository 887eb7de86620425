"""The quick look at a server that is well, which the main loop takes itself."""

import math
import threading
import time
from contextlib import closing

import pytest

from guestinit.model import Identity, Mount, Question, Verdict, Witness
from guestinit.nfs import server as server_module
from guestinit.nfs.server import Server
from tests.standins import nfs


class Held(nfs.Calls):
    """Stops part of the way through a reply, for as long as the gate is shut."""

    def send(self, reply):
        cut = self.server.cut  # the test may change it as soon as it has a whole reply
        self.wfile.write(reply[:cut])
        if reply[cut:]:
            self.server.gate.wait()
            self.wfile.write(reply[cut:])


@pytest.fixture
def peer(tmp_path):
    with nfs.serving(nfs.Files(tmp_path), "127.0.0.1", [0], Held) as (listener,):
        listener.cut, listener.gate = 1000, threading.Event()
        listener.gate.set()
        yield listener
        listener.gate.set()


@pytest.fixture
def known(peer, tmp_path):
    root = Witness(peer.files.handle_of(str(tmp_path))[4:], tmp_path.stat().st_ino)
    return Identity(3, (peer.files.fsid, 0), root, tmp_path.stat().st_ctime_ns)


@pytest.fixture
def question(peer):
    address, port = peer.server_address
    return Question(address, port, "data", "/data", (3,), Mount("/mnt", "/data", address, "0:50"))


@pytest.fixture
def server(question, monkeypatch):
    monkeypatch.setattr(server_module, "_PROMPT", 60)
    with closing(Server(question.address, question.port)) as server:
        yield server


def ask_in_full(server, question, known, times=1):
    for _ in range(times):
        assert server.answer(question, known, lambda: None, 5).verdict is Verdict.SAME


def test_only_a_connection_that_has_proved_itself_gets_by_on_a_glance(server, question, known):
    assert not server.glance(question, known, math.inf)
    ask_in_full(server, question, known, times=2)
    assert server.glance(question, known, math.inf)
    server.close()
    ask_in_full(server, question, known)
    assert not server.glance(question, known, math.inf)


@pytest.mark.parametrize("change", [{"changed": 5}, {"fsid": (99, 0)}])
def test_any_change_calls_for_the_full_question(server, question, known, change):
    ask_in_full(server, question, known, times=2)
    assert not server.glance(question, known._replace(**change), math.inf)


@pytest.mark.parametrize("cut", [0, 2, 30])
def test_a_late_reply_costs_neither_the_connection_nor_its_proof(
    peer, server, question, known, monkeypatch, cut
):
    ask_in_full(server, question, known, times=2)
    peer.cut = cut
    peer.gate.clear()
    with monkeypatch.context() as patch:
        patch.setattr(server_module, "_PROMPT", -math.inf)
        assert not server.glance(question, known, time.monotonic() + 0.05)
    peer.gate.set()
    ask_in_full(server, question, known)
    assert server.glance(question, known, math.inf)
