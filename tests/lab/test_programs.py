"""Real programs, through a planned move and an unplanned one."""

import pytest

from tests.lab.inside.programs import page

PROGRAMS = "/opt/lab/tests/lab/inside/programs.py"
CANNOT_OPEN = "unable to open database file"
CHECK_DATABASE = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
for query in ("pragma integrity_check", "select count(*) from rounds"):
    print(*database.execute(query).fetchone())
"""


def work_through_moves(lab, scenario, volume, kinds, tolerated=(), rests=False):
    """Returns how many rounds each program finished. Only the unplanned move may bring one of the
    `tolerated` errors. If it `rests`, that is once the planned move has been tried."""
    scenario.start(writers=False)
    running = [lab.spawn(["exec", "python3", "-SI", PROGRAMS, k, volume.mountpoint]) for k in kinds]

    def rounds(program):
        return [line for line in program.output().splitlines() if line not in tolerated]

    def await_progress():
        for program in running:
            before = rounds(program)
            lab.wait_until(
                lambda p=program, b=before: rounds(p) != b or not p.running(), "a round", 150
            )
            assert program.running(), program.output()

    await_progress()
    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    if rests:
        lab.write("/tmp/rest", "")
    scenario.arrived(volume, timeout=200)
    lab.run("rm -f /tmp/rest")
    await_progress()
    assert all("".join(program.output().split()).isdigit() for program in running)
    scenario.move(volume)
    scenario.arrived(volume)
    await_progress()

    lab.write("/tmp/stop", "")
    for program in running:
        program.wait()
        assert rounds(program) == [*map(str, range(len(rounds(program))))]
    return [len(rounds(program)) for program in running]


def check_database(lab, folder):
    return lab.run(["python3", "-SIc", CHECK_DATABASE, f"{folder}/database"], check=False)


def on_a_stock_mount(lab, version):
    lab.mount(lab.server().export().source, "/mnt/stock", f"vers={version}")
    lab.run(
        f"rm /tmp/stop; (sleep 8; touch /tmp/stop) & python3 -SI {PROGRAMS} sqlite /mnt/stock; wait"
    )
    return check_database(lab, "/mnt/stock")


@pytest.mark.parametrize("version", ["3", "4.0", pytest.param("4.2", marks=pytest.mark.core)])
def test_sqlite_keeps_every_transaction(lab, scenario, version):
    volume = scenario.add(options=f"vers={version}", named=True)
    stranded = ("database is locked", "disk I/O error") if version == "3" else ()
    # A planned move waits for a moment with no version 3 lock, which a busy writer never leaves.
    (rounds,) = work_through_moves(lab, scenario, volume, ["sqlite"], stranded, version == "3")
    lab.wait_for("data", stranded_locks=False)
    checked = check_database(lab, "/mnt/data")
    if CANNOT_OPEN in checked.stderr and CANNOT_OPEN in on_a_stock_mount(lab, version).stderr:
        lab.run(f"cp {volume.export.on_disk('database')} /tmp")
        assert check_database(lab, "/tmp").stdout.split() == ["ok", str(rounds)]
        pytest.xfail("a stock mount that never moved cannot open its database either")
    assert checked.stdout.split() == ["ok", str(rounds)], checked.stderr


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3", "4.0", "4.2"])
def test_fio_tar_and_a_mapped_file_lose_nothing(lab, scenario, version):
    volume = scenario.add(options=f"vers={version}", named=True)
    *_, pages = work_through_moves(lab, scenario, volume, ["fio", "tar", "mapped"])
    expected = b"".join(map(page, range(pages)))
    lab.run(f"head -c {len(expected)} {volume.export.on_disk('mapped')} >/tmp/mapped")
    assert lab.read_bytes("/tmp/mapped") == expected
