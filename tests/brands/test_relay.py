"""The relay's own process, on loopback in a network namespace of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from guestinit.relay import process

RIG = f"""
import fcntl, os, socket, subprocess, sys, threading, time
from contextlib import suppress
from pathlib import Path
sys.path.append({str(Path(__file__).parents[2])!r})
from guestinit.errors import GuestinitError
from guestinit.relay.client import Client, Entry
from guestinit.runtime.backoff import until
from tests.standins import illumos

OLD, NEW, NEWER = "127.0.0.10", "127.0.0.11", "127.0.0.12"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
relay = Client(Path())
sentries, calls, kept = [], [], []

def start():
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-IS", {process.__file__!r}]
    started = subprocess.Popen([*command, f"/proc/{{os.getpid()}}/cwd/{{relay.folder}}"])
    assert until(lambda: relay.answers() and relay.table().pid == started.pid, 30)
    return started

def answer(connection, port):
    with suppress(OSError):
        while data := connection.recv(99):
            if data == b"call":
                calls.append(port)
                connection.sendall(f"{{connection.getsockname()[0]}} {{port}}".encode())
            else:
                connection.sendall(bytes([128, 0, 0, 24]) + bytes(24))
                sentries.append(connection)

def serve(server):
    while True:
        connection, (_, port) = server.accept()
        kept.append(connection)
        threading.Thread(target=answer, args=[connection, port], daemon=True).start()

for at in [(NEW, 2049), (NEW, 111), (NEWER, 2049)]:
    threading.Thread(target=serve, args=[socket.create_server(at)], daemon=True).start()

def hear(sock):
    try:
        return sock.recv(99).decode().split()
    except ConnectionError:
        return []

def send(source, port=2049):
    sock = socket.socket()
    sock.settimeout(30)
    sock.bind(("127.0.0.1", source))
    with suppress(ConnectionError):
        sock.connect((OLD, port))
        sock.sendall(b"call")
        return sock

def call(source, port=2049):
    "The connection, and who answered and to which port."
    sock = send(source, port)
    return sock, hear(sock) if sock else []

def point(address, target, *ports):
    relay.point(address, Entry(target, frozenset(ports)), time.monotonic() + 30)

running = start()
"""
POINTED = "point(OLD, NEW, 2049, 111)\n"


def run(tmp_path, scenario, setting=POINTED):
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    code = RIG + setting + textwrap.dedent(scenario)
    done = subprocess.run([*command, code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_lends_a_reserved_port_only_to_a_caller_that_has_one(tmp_path):
    run(
        tmp_path,
        """
        who, port = call(900)[1]
        assert (who, int(port) < 1024) == (NEW, True)
        assert call(40000)[1] == [], "a user's"
        assert int(call(40001, 111)[1][1]) >= 1024
        assert (relay.folder / "control").stat().st_mode & 0o777 == 0o700
        assert os.readlink(f"/proc/{running.pid}/cwd") == "/"
        """,
    )


def test_it_refuses_another_host(tmp_path):
    run(
        tmp_path,
        """
        def ip(*words, netns=()):
            for command in words:
                subprocess.run([*netns, "ip", *command.split()], check=True)

        other = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; read _"], stdin=-1, stdout=-1)
        other.stdout.readline()
        there = ["nsenter", "-n", "-t", str(other.pid)]
        ip(f"link add near up type veth peer name far netns {other.pid}")
        ip("address add 192.0.2.1/24 dev near")
        ip("link set far up", "address add 192.0.2.2/24 dev far", netns=there)
        point("192.0.2.1", NEW, 2049)
        code = "import socket; s = socket.create_connection(('192.0.2.1', 2049), 30, ('', 900)); "
        code += "s.send(b'call'); print(s.recv(9))"
        heard = [
            subprocess.run([*where, sys.executable, "-c", code], capture_output=True, text=True)
            for where in ([], there)
        ]
        assert "127" in heard[0].stdout and "127" not in heard[1].stdout
        assert "Refused" not in heard[1].stderr and "Unreachable" not in heard[1].stderr
        """,
    )


def test_connections_are_bounded_and_users_cannot_crowd_the_kernel_out(tmp_path):
    run(
        tmp_path,
        """
        users = [call(41000 + number, 111) for number in range(10)]
        kernels = [call(900 + number) for number in range(40)]
        assert [sum(bool(heard) for _, heard in calls) for calls in (users, kernels)] == [4, 32]
        kernels[0][0].close()
        ports = iter(range(700, 900))
        assert until(lambda: call(next(ports))[1], 3)
        """,
    )


def test_it_is_repointed_comes_back_as_it_was_and_says_what_it_cannot_do(tmp_path):
    run(
        tmp_path,
        """
        before, _ = call(900)
        point(OLD, NEWER, 2049)
        assert (hear(before), call(901)[1][0], call(902, 111)[1]) == ([], NEWER, [])

        subprocess.run(["rm", "-r", relay.folder], check=True)
        assert until(relay.table, 30)
        running.kill(), running.wait()
        start()
        waiting = send(903)
        point(OLD, NEWER, 2049)
        assert hear(waiting)[0] == NEWER

        try:
            point(NEW, NEWER, 2050, 2049)
        except GuestinitError as error:
            assert "port 2049" in str(error)
        assert [*relay.table().relays] == [OLD]
        socket.create_server((NEW, 2050))
        relay.point(OLD, Entry())
        assert (relay.table().relays, call(904)[1]) == ({}, [])
        """,
    )


def test_the_kernel_is_relayed_from_every_port_and_our_probes_from_none(tmp_path):
    run(
        tmp_path,
        """
        from guestinit.nfs import rpc
        from guestinit.relay.relays import Relays

        subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
        point("192.0.2.1", NEW, 2049)
        Relays(Path(), Path("ipadm"), None)
        rpc.connect(NEW, 2049, 30).close()
        with suppress(ConnectionRefusedError):  # first, while the probes' ports are free
            rpc.connect("192.0.2.1", 2049, 30)
            sys.exit("a probe took the relay for a server")

        for port in reversed(illumos.PORTS[:-8]):  # the relay's own connections take the lowest
            sock, heard = call(port)
            assert heard, port
            sock.shutdown(socket.SHUT_WR), hear(sock), sock.close()
        """,
    )


def test_it_passes_nothing_without_a_proof_since_the_server_was_last_lost(tmp_path):
    run(
        tmp_path,
        """
        entry, ports = Entry(NEW, frozenset([2049])), iter(illumos.PORTS)

        def waits_for_a_proof(too_early):
            waiting, before = send(next(ports)), len(calls)
            relay.point(OLD, entry, too_early)
            time.sleep(1)
            assert len(calls) == before
            assert until(lambda: relay.point(OLD, entry, time.monotonic()) or calls[before:], 30)
            assert hear(waiting)[0] == NEW
            assert call(next(ports))[1][0] == NEW, "with no new proof"

        waits_for_a_proof(0)

        proven = time.monotonic()
        sentries[-1].shutdown(socket.SHUT_RDWR)
        waits_for_a_proof(proven)

        relay.point(OLD, entry, time.monotonic(), is_closed=True)
        waits_for_a_proof(0)

        proven = time.monotonic()
        running.kill(), running.wait()
        start()
        waits_for_a_proof(proven)
        """,
        setting="relay.point(OLD, Entry(NEW, frozenset([2049])))\n",
    )


@pytest.mark.parametrize(
    ("ours", "old"), [("192.0.2.2", "192.0.2.20"), ("2001:db8::2", "2001:db8::20")]
)
def test_lx_ends_the_connections_to_an_address_at_once(tmp_path, ours, old):
    run(
        tmp_path,
        """
        from guestinit.illumos import connections

        for address in (ours, old):
            subprocess.run(["ip", "address", "add", address, "dev", "lo", "nodad"], check=True)
        family = socket.AF_INET6 if ":" in old else socket.AF_INET
        stuck = []
        for source, port in [(1023, 2049), (650, 2049), (512, 4045)]:
            with socket.create_server((old, port), family=family) as server:
                stuck.append(socket.create_connection((old, port), 5, (ours, source)))
                far, _ = server.accept()
            far.setsockopt(socket.IPPROTO_TCP, 19, 1)  # TCP_REPAIR: it vanishes with no word
            far.close()
        subprocess.run(["/usr/sbin/nft", "-f", "-"], input=illumos.RULES.encode(), check=True)
        connections.provoke(Path("/"), old)
        assert [hear(sock) for sock in stuck] == [[]] * 3
        """,
        setting=f"ours, old = {ours!r}, {old!r}\n",
    )


def test_the_proof_before_a_move_counts_for_the_first_connection_alone(tmp_path):
    run(
        tmp_path,
        """
        assert call(900)[1]
        first, heard = sentries[0], len(calls)
        first.shutdown(socket.SHUT_RDWR)  # as when another server takes the address
        waiting = send(901)
        assert until(lambda: sentries[-1] is not first, 30)
        time.sleep(1)
        assert len(calls) == heard
        point(OLD, NEW, 2049)
        assert hear(waiting)[0] == NEW
        """,
    )
