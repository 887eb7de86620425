"""Work of the kinds that people do, until /tmp/stop exists: `programs.py KIND FOLDER`.

Each prints the number of every round that it has finished, and then waits while /tmp/rest exists.
"""

import itertools
import mmap
import os
import sqlite3
import subprocess
import sys
import time

PAGE = 4096


def page(number):
    return b"%016d" % number * (PAGE // 16)


def sqlite(folder):
    database = sqlite3.connect(f"{folder}/database")
    database.execute("create table rounds (number integer primary key, page blob)")
    for number in itertools.count():
        while not commit(database, number):
            time.sleep(1)
        yield number


def commit(database, number):
    """A failure is printed, for the test to judge. One may come after the row is in."""
    try:
        with database:
            database.execute("insert or replace into rounds values (?, ?)", (number, page(number)))
    except sqlite3.OperationalError as error:
        print(error, flush=True)
        return False
    return True


def mapped(folder):
    with open(f"{folder}/mapped", "w+b") as file:
        file.truncate(PAGE * 16384)
        memory = mmap.mmap(file.fileno(), 0)
    for number in range(16384):
        memory[number * PAGE : (number + 1) * PAGE] = page(number)
        memory.flush()
        yield number


def tar(folder):
    subprocess.run(["tar", "-cf", f"{folder}/archive", "-C", "/etc", "apt"], check=True)
    for number in itertools.count():
        for action in ("--extract", "--compare"):
            subprocess.run(["tar", action, "-f", "archive"], cwd=folder, check=True)
        yield number


def fio(folder):
    job = "--name=fio --size=1m --bs=32k --rw=randwrite --direct=1 --verify=crc32c --verify_fatal=1"
    for number in itertools.count():
        command = ["fio", *job.split(), f"--randseed={number}", "--output=/dev/null"]
        subprocess.run(command, cwd=folder, check=True)
        yield number


if __name__ == "__main__":
    for done in globals()[sys.argv[1]](sys.argv[2]):
        print(done, flush=True)
        while os.path.exists("/tmp/rest"):
            time.sleep(0.2)
        if os.path.exists("/tmp/stop"):
            break
