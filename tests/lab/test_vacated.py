"""New mounts of an address that a mount has left."""

import itertools
import json
import time
from functools import partial

import pytest

VERSIONS = ("3", "4.0", "4.2")
STRATEGIES = ("repoint", "redirect")
LAPSE = 30  # seconds for which a mount is let through on one answer
PINS = "/sys/fs/bpf/guestinit"
REFUSED = "Remote address changed"


def mount_and_write(source, version, path="/mnt/new", by_call=False):
    """With no pause between. `by_call` leaves mount.nfs out, as Docker does."""
    options = f"vers={version},retry=0"
    if by_call:
        address, _, export = source.rpartition(":")
        source, options = f"-i :{export}", f"addr={address},vers={version},nolock"
    mount = f"mount -t nfs -o {options},X-mount.mkdir {source} {path}"
    return f"{mount} && echo hi >{path}/new && umount -i {path}"


def write_through(lab, source, version, by_call=False):
    return lab.run(mount_and_write(source, version, by_call=by_call), check=False)


def is_refused(lab, outcome, version):
    """On version 3 the moved server may be the first to say no, to a handle that is not its own.
    Under a redirect its portmapper answers too, with a mountd port that only it may have."""
    said = [REFUSED, "Stale file handle"] if version == "3" else [REFUSED]
    if version == "3" and lab.daemon.published()["volumes"][0]["redirected_from"]:
        said.append("Connection timed out")
    return any(words in outcome.stderr for words in said) and "/mnt/new" not in lab.mounts()


def each_version(scenario, **fields):
    return {v: scenario.add(f"v{v.replace('.', '')}", f"vers={v}", **fields) for v in VERSIONS}


def arrive(lab, scenario):
    lab.daemon.refresh()
    for volume in scenario.volumes:
        scenario.arrived(volume)


@pytest.mark.core
def test_whoever_takes_the_address_cannot_be_mounted_until_it_is_freed(lab, scenario):
    volumes = each_version(scenario)
    for volume in volumes.values():
        volume.export.write("mine", "")
    scenario.start(writers=False)
    vacated = {version: volume.server.address for version, volume in volumes.items()}
    for volume in volumes.values():
        scenario.move(volume)
    arrive(lab, scenario)
    twins = {v: lab.server(address=vacated[v]).export(fsid=volumes[v].export.fsid) for v in volumes}

    def all_are_refused():
        for version, by_call in itertools.product(VERSIONS, (False, True)):
            outcome = write_through(lab, twins[version].source, version, by_call)
            assert volumes[version].export.listdir() == ["mine"]
            assert is_refused(lab, outcome, version), outcome

    all_are_refused()
    for version, volume in volumes.items():
        status = lab.wait_for(volume.name, next=f"guestinit remount {volume.name}")
        assert f"still files it under {vacated[version]}" in status["reason"]
    lab.daemon.kill()
    all_are_refused()

    lab.daemon.start()
    for version, volume in volumes.items():
        lab.guestinit("remount", volume.name, check=True)
        assert write_through(lab, twins[version].source, version).returncode == 0
        assert (twins[version].listdir(), volume.export.listdir()) == (["new"], ["mine"])
    assert not lab.exists(PINS)


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(s, marks=pytest.mark.slow) for s in STRATEGIES)]
)
def test_another_export_of_a_filer_that_one_has_left_never_leads_to_the_new_server(
    lab, scenario, strategy
):
    lab.configure(f'strategy = "{strategy}"\n[follow]\nenabled = true\n')
    volumes = each_version(scenario, named=True)
    scenario.start()
    others = {}
    for version, volume in volumes.items():
        filer, heir = volume.server, lab.server()
        lab.dns.set(f"filer-{volume.name}.example.test", filer.address)
        other = filer.export("/exports/other")
        others[version] = other, heir.export(other.path, other.fsid)
        volume.writer.toggle_lock()
        volume.export = heir.serve(volume.export)
        scenario.announce(volume, heir.address)
    arrive(lab, scenario)

    for version, volume in volumes.items():
        meant, namesake = others[version]
        outcome = write_through(lab, meant.at(f"filer-{volume.name}.example.test"), version)
        assert namesake.listdir() == []
        assert is_refused(lab, outcome, version), outcome
        status = lab.wait_for(volume.name, next=f"guestinit remount {volume.name}")
        assert f"a new mount of {meant.server.address} that would reach" in status["reason"]

        # The new server is still mounted by its own address.
        assert write_through(lab, namesake.source, version).returncode == 0
        assert (meant.listdir(), namesake.listdir()) == ([], ["new"])
        volume.writer.wait_for_progress()
        assert volume.writer.errors() == []


def test_a_mount_that_hangs_in_the_outage_does_not_complete_on_the_new_server(lab, scenario):
    volumes = each_version(scenario)
    del volumes["3"]  # which first needs an answer from mountd
    others = {v: volume.server.export("/exports/other") for v, volume in volumes.items()}
    scenario.start(writers=False)
    lab.daemon.refresh()
    hung = {}
    for version, other in others.items():
        command = mount_and_write(other.source, version, f"/mnt/{version}")
        other.server.move()
        hung[version] = lab.spawn(command)
    waiting = "cat /proc/[0-9]*/stack 2>/dev/null | grep -c nfs4_get_rootfh"
    lab.wait_until(lambda: lab.run(waiting, check=False).stdout == "2\n")

    for volume in volumes.values():
        scenario.announce(volume, volume.server.address)
    arrive(lab, scenario)

    for version, process in hung.items():
        process.wait()
        assert others[version].listdir() == []
        assert REFUSED in process.output()


def test_what_does_not_mean_another_server_goes_on_working(lab):
    exports = {version: lab.server().export(options="crossmnt") for version in VERSIONS}
    sources = {version: export.source for version, export in exports.items()}
    nested = {v: export.server.export("/exports/data/nested") for v, export in exports.items()}
    names = ""
    for version, export in exports.items():
        export.write("mine", "")
        lab.mount(export.source, f"/mnt/{version}", f"vers={version}")
        lab.dns.set(host := f"v{version}.example.test", export.server.address)
        names += f'names."{export.server.address}" = "{host}"\n'
    lab.configure(f"[follow]\nenabled = true\n{names}")
    lab.daemon.start()

    def addresses():
        volumes = (lab.daemon.published() or {}).get("volumes", [])
        return {volume["address"] for volume in volumes if volume["ready"]}

    lab.wait_until(lambda: len(addresses()) == 3)
    vacated = {version: export.server.address for version, export in exports.items()}
    for version, export in exports.items():
        lab.dns.set(f"v{version}.example.test", export.server.move())
    lab.daemon.refresh()
    lab.wait_until(lambda: addresses() == {e.server.address for e in exports.values()})

    for version, export in exports.items():
        again = partial(write_through, lab, sources[version], version)
        if version != "3":  # after a repoint, mountd is looked for at the old address
            lab.wait_until(lambda again=again: again().returncode == 0, "fstab's own words")
            assert "new" in export.listdir()
        lab.run(f"""
            echo sub >/mnt/{version}/nested/sub
            mkdir -p /srv/view; mount --bind /mnt/{version} /srv/view; echo bound >/srv/view/bound
            unshare --mount sh -c 'echo copied >/mnt/{version}/copied'
            umount -i /srv/view
            mount -i -o remount,addr={vacated[version]} /mnt/{version}
        """)
        assert nested[version].listdir() == ["sub"] and {"bound", "copied"} < {*export.listdir()}

    # Those words mean somebody else once that somebody is there.
    stranger = lab.server(address=vacated["4.0"]).export()
    lab.wait_until(lambda: "another server answers" in str(lab.daemon.published()))
    assert is_refused(lab, write_through(lab, stranger.source, "4.0"), "4.0")
    # After a repoint, a mount that gets a client of its own reaches that server.
    assert write_through(lab, stranger.source, "4.1").returncode == 0
    assert stranger.read("new") == "hi\n"

    # So does any mount once the moved one has gone, even with nobody to lift the gate.
    lab.daemon.stop()
    lab.run(f"rm {stranger.on_disk('new')}; umount -i /mnt/4.0/nested /mnt/4.0")
    assert write_through(lab, stranger.source, "4.0").returncode == 0
    assert stranger.listdir() == ["new"]

    lab.run("umount -i -R /mnt/3 /mnt/4.2")
    lab.guestinit("clean", check=True)
    assert not lab.exists(PINS) and "dnat" not in lab.run("nft list ruleset").stdout


def test_a_server_that_only_got_another_address_is_mounted_by_the_old_one_while_it_has_it(
    lab, scenario
):
    volumes = each_version(scenario)
    others = {v: volume.server.export("/exports/other") for v, volume in volumes.items()}
    sources = {version: other.source for version, other in others.items()}
    scenario.start()
    vacated = {version: volume.server.address for version, volume in volumes.items()}
    for volume in volumes.values():
        scenario.announce(volume, volume.server.add_address())
    arrive(lab, scenario)

    def all_are_mounted():
        for version, other in others.items():
            lab.run(mount_and_write(sources[version], version))
            assert other.listdir() == ["new"]
            lab.run(["rm", other.on_disk("new")])

    for version in VERSIONS:  # once guestinit has seen who is at the old address
        again = partial(write_through, lab, sources[version], version)
        lab.wait_until(lambda again=again: again().returncode == 0, "the gate to open", 10)
    all_are_mounted()
    lab.daemon.restart()
    time.sleep(LAPSE + 2)
    all_are_mounted()
    assert not any(scenario.status(volume)["next"] for volume in volumes.values())

    stranger = lab.server()
    stranger.export("/exports/other", others["3"].fsid)
    for version, volume in volumes.items():
        volume.server.remove_address(vacated[version])
    stranger.set_addresses(list(vacated.values()))
    for version, volume in volumes.items():
        lab.wait_for(volume.name, next=f"guestinit remount {volume.name}")
        assert is_refused(lab, write_through(lab, sources[version], version), version)
        assert others[version].listdir() == []


def test_a_kernel_that_can_have_no_gate_still_moves_and_the_true_cause_is_given(lab, scenario):
    lab.run("mount -t tmpfs none /sys/kernel/btf")
    lab.configure("[follow]\nenabled = true\n")
    volume = scenario.add(options="vers=4.2", named=True)
    scenario.start()
    vacated, namesake = volume.server.address, volume.server.export("/exports/other")
    scenario.move(volume)
    arrive(lab, scenario)
    meant = lab.server(address=vacated).export(namesake.path)
    lab.dns.set("filer.example.test", vacated)

    lab.mount(meant.at("filer.example.test"), "/mnt/astray", "vers=4.2,ro")

    step = "stop guestinit, unmount /mnt/data, /mnt/astray, and start it again"
    reason = lab.wait_for("mnt-astray", "blocked", next=step)["reason"]
    assert f"reaches {volume.server.address} instead" in reason and "has no BTF" in reason
    checks = json.loads(lab.guestinit("doctor", "--json").stdout)["checks"]
    assert [c["warning"] for c in checks if c["name"] == "vacated addresses"] == [True]

    lab.daemon.stop()
    volume.writer.stop()
    lab.run("umount /mnt/data /mnt/astray")
    lab.daemon.start()
    lab.wait_for("data", ready=True)
    lab.wait_until(lambda: "dnat" not in lab.run("nft list ruleset").stdout)
    lab.run(mount_and_write(meant.source, "4.2"))
    assert (meant.listdir(), namesake.listdir()) == (["new"], [])
