"""The relay's own process, on loopback in a network namespace of its own."""

import subprocess
import sys
import textwrap

from guestinit.relay import process

RIG = f"""
import os, socket, subprocess, sys, threading
from pathlib import Path
from guestinit.errors import GuestinitError
from guestinit.relay.client import Client
from guestinit.relay.wake import wake
from guestinit.runtime.backoff import until

OLD, NEW, NEWER = "127.0.0.10", "127.0.0.11", "127.0.0.12"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
relay = Client(Path())

def start():
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-IS", {process.__file__!r}]
    started = subprocess.Popen([*command, f"/proc/{{os.getpid()}}/cwd/{{relay.folder}}"])
    assert until(lambda: relay.is_running() and relay.table().pid == started.pid, 30)
    return started

def greet(server):
    kept = []
    while True:
        connection, (_, port) = server.accept()
        connection.sendall(f"{{server.getsockname()[0]}} {{port}}".encode())
        kept.append(connection)

for at in [(NEW, 2049), (NEW, 111), (NEWER, 2049)]:
    threading.Thread(target=greet, args=[socket.create_server(at)], daemon=True).start()

def hear(sock):
    try:
        return sock.recv(99).decode().split()
    except ConnectionError:
        return []

def call(source, port=2049):
    "The connection, and who answered and to which port."
    sock = socket.socket()
    sock.settimeout(30)
    sock.bind(("127.0.0.1", source))
    try:
        sock.connect((OLD, port))
    except ConnectionError:
        return sock, []
    return sock, hear(sock)

running = start()
relay.point(OLD, NEW, [2049, 111])
"""


def run(tmp_path, scenario):
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    code = RIG + textwrap.dedent(scenario)
    done = subprocess.run([*command, code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_lends_a_reserved_port_only_to_a_caller_that_has_one(tmp_path):
    run(
        tmp_path,
        """
        who, port = call(900)[1]
        assert (who, int(port) < 1024) == (NEW, True)
        assert call(40000)[1] == [], "a user's"
        assert call(650)[1] == [], "a probe's"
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
        relay.point("192.0.2.1", NEW, [2049])
        code = "import socket; s = socket.create_connection(('192.0.2.1', 2049), 30, ('', 900)); "
        code += "print(s.recv(9))"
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
        relay.point(OLD, NEWER, [2049])
        assert (hear(before), call(901)[1][0], call(902, 111)[1]) == ([], NEWER, [])

        subprocess.run(["rm", "-r", relay.folder], check=True)
        assert until(relay.table, 30)
        running.kill(), running.wait()
        start()
        assert call(903)[1][0] == NEWER

        try:
            relay.point(NEW, NEWER, [2050, 2049])
        except GuestinitError as error:
            assert "port 2049" in str(error)
        assert [*relay.table().relays] == [OLD]
        socket.create_server((NEW, 2050))
        relay.point(OLD, "", [])
        assert (relay.table().relays, call(904)[1]) == ({}, [])
        """,
    )


def test_a_connection_whose_server_has_gone_is_ended_at_once(tmp_path):
    run(
        tmp_path,
        """
        server = socket.create_server(("127.0.0.20", 2049))
        stuck = socket.create_connection(("127.0.0.20", 2049), 30, ("127.0.0.1", 1000))
        far, _ = server.accept()
        far.setsockopt(socket.IPPROTO_TCP, 19, 1)  # TCP_REPAIR: it vanishes with no word
        far.close()
        wake("127.0.0.1", "127.0.0.20", 2049)
        assert hear(stuck) == []
        """,
    )
