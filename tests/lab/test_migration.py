"""docs/migration.md, command by command. The lab's guest stands for each of the fleet in turn."""

import json
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text()
_, REHEARSE, HURRY, WATCH, TAKE_BACK = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
FIREWALL = "table inet wall {{ chain {0} {{ type filter hook {0} priority 0; {1} drop; }}; }}"


class Operator:
    def __init__(self, lab, volume, new):
        self.lab, self.old, self.new = lab, volume.server.address, new
        lab.write("/tmp/guests", "web1\n")

    def types(self, commands):
        shell = f'cd /tmp; ssh() {{ shift; "$@"; }}; old={self.old} new={self.new} guest=web1\n'
        return self.lab.run(f"set +e; {shell}{commands}", check=False, timeout=120).stdout


def kinds(lab):
    return [event["kind"] for event in lab.events()]


def test_a_guest_that_moves(lab, scenario):
    volume = scenario.add(named=True)
    scenario.start()
    operator = Operator(lab, volume, lab.network.fresh_address("other"))
    volume.server.add_address(operator.new)

    assert operator.types(REHEARSE) == (
        f"data can move to {operator.new}, by redirect. Files stay open.\n"
        f"{operator.new} is the server that the mount is using, still running.\n"
    )
    assert (operator.types(WATCH), kinds(lab)) == ("NOT LEFT: web1\n", ["mounted"])
    scenario.announce(volume, operator.new)
    operator.types(HURRY)
    assert operator.types(WATCH) == ""
    assert kinds(lab) == ["mounted", "announced", "moved"]

    assert "Pinned data" in operator.types(TAKE_BACK)
    scenario.arrived(volume, operator.old)
    assert scenario.status(volume)["pending"]["address"] == operator.new
    lab.guestinit("unpin", "data", check=True)
    scenario.arrived(volume)

    volume.server.remove_address(operator.old)
    volume.writer.wait_for_progress()
    assert "unreachable" not in kinds(lab)
    scenario.verify()
    lab.daemon.stop()
    assert operator.types(WATCH) == "NOT LEFT: web1\n"


@pytest.mark.parametrize(
    "cause", ["filtered-port", pytest.param("another-volume", marks=pytest.mark.slow)]
)
def test_a_guest_that_cannot_move_is_caught_before_the_old_address_goes(lab, scenario, cause):
    lab.configure('[metrics]\nfile = "/tmp/guestinit.prom"\n')
    volume = scenario.add(named=True)
    scenario.start()
    operator = Operator(lab, volume, lab.network.fresh_address())
    if cause == "filtered-port":
        volume.server.add_address(operator.new)
        lab.run(["nft", FIREWALL.format("output", f"ip daddr {operator.new}")])
    else:
        lab.server(address=operator.new).export(fsid=volume.export.fsid)

    scenario.announce(volume, operator.new)  # as somebody would who skipped the rehearsal
    operator.types(HURRY)
    rehearsed = operator.types(REHEARSE)
    assert f"({cause})" in rehearsed and rehearsed.endswith("NOT READY: web1\n")
    assert operator.types(WATCH) == "NOT LEFT: web1\n"
    lab.wait_until(lambda: scenario.status(volume)["overdue"])
    status = lab.guestinit("status")
    assert (status.returncode, operator.new in status.stdout) == (3, True)
    assert {"announced", "refused", "overdue"} <= {*kinds(lab)}
    lab.wait_until(lambda: 'move_overdue{volume="data"} 1' in lab.read("/tmp/guestinit.prom"))

    scenario.announce(volume, operator.old)
    operator.types(HURRY)
    assert (lab.status()["health"], kinds(lab)[-1]) == ("ok", "withdrawn")
    scenario.verify()


@pytest.mark.slow
def test_check_tells_the_causes_apart(lab, scenario):
    server = lab.server()
    three = scenario.add("three", "vers=3", server.export("/exports/three"))
    scenario.add("four", "vers=4.0", server.export("/exports/four"))
    three.export.write("file", "")
    scenario.start(writers=False)
    filtered, closed = server.add_address(), lab.server("ganesha").address
    server.run(["nft", FIREWALL.format("input", f"ip daddr {filtered} tcp dport 2049")])
    lab.spoiled = True
    cases = [
        ("three", "203.0.113.9", "no-route"),
        ("three", lab.network.fresh_address(), "no-answer"),
        ("three", filtered, "filtered-port"),
        ("three", closed, "closed-port"),
        ("three", lab.server().export("/exports/else").server.address, "refused-export"),
        ("four", lab.server("v4.1").export("/exports/four").server.address, "missing-version"),
    ]
    for name, address, cause in cases:
        result = lab.guestinit("check", name, address, "--json")
        assert (result.returncode, json.loads(result.stdout)["cause"]) == (3, cause), result
    server.run("nft delete table inet wall")
    lab.spoiled = False

    result = json.loads(lab.guestinit("check", "three", filtered, "--json", check=True).stdout)
    assert [mount["mountpoint"] for mount in result["mounts"]] == ["/mnt/three", "/mnt/four"]
    assert (result["strategy"], kinds(lab)) == ("repoint", ["mounted"] * 2)
