"""Real Docker and Podman containers, with nothing set but `follow.enabled`."""

import pytest

from tests.lab.containers import Docker, Podman

NAME = "files.example.test"
FOLLOW = "[follow]\nenabled = true\n"


def volumes(lab):
    return {v["mountpoint"]: v for v in (lab.daemon.published() or {}).get("volumes", [])}


@pytest.mark.parametrize("kind", [Docker, pytest.param(Podman, marks=pytest.mark.slow)])
def test_a_container_follows_its_volumes_name_and_so_does_one_that_starts_later(lab, kind):
    server = lab.server()
    exports = {name: server.export(f"/exports/{name}") for name in ("early", "late")}
    lab.dns.set(NAME, server.address)
    lab.configure(FOLLOW)
    writers = {}
    with kind(lab) as engine:
        for (name, export), version in zip(exports.items(), ("4.2", "3")):
            if kind is Docker:
                engine.volume(name, f":{export.path}", f"addr={NAME},vers={version}")
            else:
                engine.volume(name, export.at(NAME), f"vers={version}")
            path, lock = engine.mountpoint(name), version != "3"
            writers[name] = engine.writer("/data", f"-v {name}:/data", pause=0.5, lock=lock)
            if name == "early":  # with an engine that would answer nothing
                lab.run(f"echo 1 >{engine.cgroup}/engine/cgroup.freeze")
                lab.daemon.start()
            lab.wait_until(lambda at=path: volumes(lab).get(at, {}).get("ready"), lab.status)
            lab.run(f"echo 0 >{engine.cgroup}/engine/cgroup.freeze")

            lab.dns.set(NAME, server.move())
            for volume in volumes(lab).values():
                lab.wait_for(volume["name"], address=server.address, unprotected=None)
            for writer in writers.values():
                writer.wait_for_progress()

        assert not exports["early"].rival_can_lock("records")
        for name, writer in writers.items():
            writer.verify(exports[name])
        lab.wait_until(lambda: not volumes(lab), lab.status)
