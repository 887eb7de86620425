"""The guest's end of the channel: one JSON call a line, none of which waits for another."""

import binascii
import contextlib
import fcntl
import json
import os
import queue
import re
import select
import signal
import socket
import subprocess
import threading
import time

ENVIRONMENT = {"PATH": os.environ["PATH"], "HOME": "/root", "LANG": "C.UTF-8"}
EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, (2).to_bytes(4, "little")
groups = set()  # the process groups that the current test started


def encode(data):
    return binascii.b2a_base64(data, newline=False).decode()


def start(command, output, errors, lasting):
    process = subprocess.Popen(
        ["/bin/sh", "-ec", command] if isinstance(command, str) else command,
        stdout=output,
        stderr=errors,
        env=ENVIRONMENT,
        cwd="/",
        start_new_session=True,
    )
    if not lasting:
        groups.add(process.pid)
    return process


def kill_group(group):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def run(command, limit, lasting):
    # Files, not pipes, which a daemon or a hung child would hold open.
    with open(os.memfd_create("out"), "rb") as out, open(os.memfd_create("err"), "rb") as err:
        process = start(command, out, err, lasting)
        with open(os.pidfd_open(process.pid), "rb") as ended:
            if select.select([ended], [], [], limit)[0]:
                process.wait()
            else:
                kill_group(process.pid)
        out.seek(0)
        err.seek(0)
        return process.returncode, *(file.read().decode(errors="replace") for file in (out, err))


def spawn(command, log, lasting):
    with open(log, "wb") as output:
        process = start(command, output, output, lasting)
    threading.Thread(target=process.wait).start()
    return process.pid


def send_signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number)


def kill_started():
    while groups:
        kill_group(groups.pop())


def read(path, offset):
    try:
        with open(path, "rb") as file:
            if offset:
                file.seek(offset)
            return encode(file.read())
    except (FileNotFoundError, ProcessLookupError):
        return None


def write(path, data, mode):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(binascii.a2b_base64(data))
    if mode is not None:
        os.chmod(path, mode)


def try_lock(path):
    with open(path, "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def locks(path):
    found = os.stat(path)
    key = f" {os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino} "
    with open("/proc/locks") as table:
        # A client with a write delegation keeps its locks to itself.
        held = re.compile(r"[0-9]+: (POSIX|OFDLCK|DELEG +\w+ +WRITE) ")
        return [line.strip() for line in table if key in line and held.match(line)]


def shut_down_file_system(path):
    """Nothing more reaches its disk, not even the journal's last transaction."""
    folder = os.open(path, os.O_RDONLY)
    fcntl.ioctl(folder, EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH)
    os.close(folder)


def ask_daemon(request):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect("/run/guestinit/control/sock")
        daemon.sendall(json.dumps(request).encode() + b"\n")
        return json.load(daemon.makefile("rb"))


def set_clock(now):
    time.clock_settime(time.CLOCK_REALTIME, now)


CALLS = {
    call.__name__: call
    for call in [
        *(run, spawn, send_signal, kill_started, read, write, try_lock, locks, set_clock),
        *(ask_daemon, time.monotonic, os.listdir, os.path.lexists, os.path.getsize),
        shut_down_file_system,
    ]
}


def answer(call):
    try:
        return {"id": call["id"], "value": CALLS[call["name"]](*call["arguments"])}
    except Exception as error:
        return {"id": call["id"], "error": repr(error)}


def open_port():
    while True:
        with contextlib.suppress(OSError, IndexError):
            return os.open("/dev/" + os.listdir("/sys/class/virtio-ports")[0], os.O_RDWR)
        time.sleep(0.05)


def main():
    port = open_port()
    replies, sending = os.fdopen(port, "wb"), threading.Lock()

    def send(message):
        with sending:
            replies.write(json.dumps(message).encode() + b"\n")
            replies.flush()

    # Under emulation, starting a thread costs more than most calls do.
    resting = []

    def serve(inbox):
        while True:
            reply = answer(inbox.get())
            resting.append(inbox)
            send(reply)

    def hand_over(call):
        if resting:
            inbox = resting.pop()
        else:
            inbox = queue.SimpleQueue()
            threading.Thread(target=serve, args=[inbox]).start()
        inbox.put(call)

    send({"booted": True})
    for line in os.fdopen(port, "rb", closefd=False):
        with contextlib.suppress(ValueError):
            hand_over(json.loads(line))


if __name__ == "__main__":
    main()
