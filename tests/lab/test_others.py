"""The mounts that others make."""

import json

import pytest

EXPIRY = 12  # seconds: more than the time between probes, so that a visit by each would show
UNITS = "autofs mnt-systemd.automount"
CONTAINER = """
exec unshare --mount --propagation slave sh -ec '
    mount --mkdir --bind /mnt/hand /srv/view
    mount --mkdir -t nfs -o vers=4.1 hidden.example.test:/exports/data /srv/hidden
    echo up; exec sleep infinity'
"""


@pytest.fixture
def automounters(lab):
    yield
    lab.call("kill_started")
    lab.run(f"systemctl stop {UNITS}", check=False)


def test_each_kind_follows_a_move_with_files_open_and_stays_its_owners(lab, automounters):
    kinds = ("hand", "fstab", "systemd", "auto", "docker", "hidden")
    exports = {kind: lab.server().export() for kind in kinds}
    source = {kind: export.at(f"{kind}.example.test") for kind, export in exports.items()}

    def announce(address_of):
        lab.dns.records = {f"{k}.example.test": (address_of(e.server),) for k, e in exports.items()}
        lab.dns.reload()

    def followed():
        return {volume["name"]: volume for volume in lab.daemon.published()["volumes"]}

    announce(lambda server: server.address)
    lab.mount(source["hand"], "/mnt/hand", "vers=3")
    lab.write(
        "/etc/fstab",
        f"{source['fstab']} /mnt/fstab nfs vers=4.0,X-mount.mkdir\n"
        f"{source['systemd']} /mnt/systemd nfs noauto,x-systemd.automount\n",
    )
    lab.write("/etc/auto.master", f"/mnt/auto /etc/auto.lab --timeout={EXPIRY}\n")
    lab.write("/etc/auto.lab", f"data {source['auto']}\n")
    lab.run(f"mount /mnt/fstab; systemctl daemon-reload; systemctl start {UNITS}")
    by_address = exports["docker"].server.address  # by the system call alone, as Docker does it
    lab.run(f"mount --mkdir -i -t nfs -o vers=4,addr={by_address} :/exports/data /mnt/docker")
    container = lab.spawn(CONTAINER)
    lab.wait_until(lambda: container.output() == "up\n", container.output)

    checks = json.loads(lab.guestinit("doctor", "--json").stdout)["checks"]
    advice = {check["name"]: check["fix"] for check in checks if "unprotected" in check["detail"]}
    assert "`enabled = true`" in advice["mount /mnt/hand"] and len(advice) == 4
    assert by_address in advice["mount /mnt/docker"]

    lab.configure(f'[follow]\nenabled = true\nnames."{by_address}" = "docker.example.test"\n')
    lab.daemon.start()
    inside = f"nsenter -m -t {container.pid}"
    places = [(kind, f"/mnt/{kind}", "") for kind in ("hand", "fstab", "systemd", "docker")]
    places += [("auto", "/mnt/auto/data", ""), ("hidden", "/srv/hidden", inside)]
    writers = [(kind, lab.writer(path, pause=0.5, under=under)) for kind, path, under in places]
    writers.append(("hand", lab.writer("/srv/view", name="bound", pause=0.5, under=inside)))
    lab.wait_until(lambda: sum(v["ready"] and v["followed"] for v in followed().values()) == 6)

    announce(lambda server: server.move())
    for kind, writer in writers:
        writer.wait_for_progress()
        assert not exports[kind].rival_can_lock(writer.name)
    addresses = {export.server.address for export in exports.values()}
    lab.wait_until(lambda: {v["address"] for v in followed().values()} == addresses, followed)
    assert {e["subject"] for e in lab.events() if e["kind"] == "moved"} == followed().keys()
    for _, writer in writers:
        writer.ask_to_stop()
    for kind, writer in writers:
        writer.verify(exports[kind])

    container.kill()
    lab.run("umount /mnt/fstab; touch /mnt/fstab/not-sealed")
    left = {"mnt-hand", "mnt-systemd", "mnt-docker"}
    lab.wait_until(lambda: followed().keys() == left, followed, timeout=4 * EXPIRY)
    assert lab.mounts().keys() == {"/mnt/hand", "/mnt/systemd", "/mnt/docker"}


@pytest.mark.slow
def test_one_line_of_names_lasts_through_moves_and_new_mounts(lab):
    export, name = lab.server().export(), "files.example.test"
    lab.dns.set(name, export.server.address)
    lab.configure(f'[follow]\nenabled = true\nnames."{export.server.address}" = "{name}"\n')
    lab.daemon.start()
    for turn in range(3):
        lab.mount(export.source, "/mnt/data", "vers=3,nolock")
        writer = lab.writer("/mnt/data", pause=0.5, lock=False)
        lab.wait_for("mnt-data", ready=True)
        if turn == 2:  # so that only its note tells what the name gave
            lab.daemon.stop()
        lab.dns.set(name, export.server.move())
        lab.daemon.start()
        lab.wait_for("mnt-data", address=export.server.address)
        writer.wait_for_progress()
        writer.verify(export)
        lab.run("umount -i /mnt/data")
        lab.wait_for("mnt-data", None)
