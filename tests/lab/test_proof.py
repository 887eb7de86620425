"""Each kind of evidence, on a real kernel and server: a twin is refused, and the volume is not.

A twin has the same fsid, path, names and inode numbers.
"""

import uuid

import pytest

from tests.lab.zone import entry

USER = "setpriv --reuid 1000 --regid 1000 --clear-groups"
MAPPER = """
import ctypes, os, sys, time
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 6)
memory = ctypes.c_void_p(libc.mmap(None, 6, 3, 1, file, ctypes.c_long(0)))
os.close(file)
ctypes.memmove(memory, b"mapped", 6)
print("mapped", flush=True)
while not os.path.exists("/tmp/go"):
    time.sleep(0.1)
libc.msync(memory, 6, 4)
"""


def twin_of(lab, export, *names):
    fsid = export.fsid if isinstance(export.fsid, int) else uuid.uuid4()
    twin = lab.server().export(export.path, fsid, export.options)
    for name in names:
        twin.write(name, "somebody else's")
    return twin


def leave_before_it_is_noted(lab, volumes, change):
    """The daemon cannot look between the change and the server's going."""
    pid = lab.daemon.pid()
    lab.run(f"kill -STOP {pid}")
    change()
    for volume in volumes:
        volume.server.remove_address()
    lab.run(f"kill -CONT {pid}")


def refuses_the_twins_and_follows(lab, scenario, twins):
    for volume, twin in zip(scenario.volumes, twins):
        scenario.announce(volume, twin.server.address)
    for volume, twin in zip(scenario.volumes, twins):
        assert (
            f"not moving to {twin.server.address}" in lab.wait_for(volume.name, "blocked")["reason"]
        )
    for volume in scenario.volumes:
        scenario.move(volume)
    for volume in scenario.volumes:
        scenario.arrived(volume)
    assert "remounted" not in lab.daemon.log()


def test_a_volume_that_was_empty_a_moment_ago(lab, scenario):
    busy = scenario.add("busy", "vers=4.0", named=True)
    idle = [scenario.add(f"idle{v}", f"vers={v}", named=True) for v in ("4.0", "4.2")]
    scenario.start(writers=False)

    def fill():
        scenario.write(busy)
        lab.run("".join(f"echo one >{volume.mountpoint}/records\n" for volume in idle))

    leave_before_it_is_noted(lab, scenario.volumes, fill)
    twins = [twin_of(lab, v.export, "records", "records.unsynced") for v in scenario.volumes]
    inodes = lab.run(["stat", "-c%i", *(e.on_disk("records") for e in (busy.export, twins[0]))])
    assert len(set(inodes.stdout.split())) == 1

    refuses_the_twins_and_follows(lab, scenario, twins)
    scenario.verify(busy)


@pytest.mark.parametrize("brand", ["lx", pytest.param("smartos", marks=pytest.mark.slow)])
def test_a_zones_volume_that_was_empty_a_moment_ago(lab, zone, brand):
    exports = {"numbered": lab.server().export(), "random": lab.server().export(fsid=uuid.uuid4())}
    twins = {name: twin_of(lab, export, "file") for name, export in exports.items()}
    zone.provision(*(entry(name, export) for name, export in exports.items()))
    lab.daemon.start()
    for name in exports:
        lab.wait_for(name, ready=True)
    lab.daemon.refresh()  # which waits for its chores

    def point(places):
        zone.publish(*({"name": name, "nfsvolume": e.source} for name, e in places.items()))
        lab.daemon.refresh()

    # illumos's client gets the folder's attributes with the create. Linux's 4.0 has to be asked.
    fill = "for name in numbered random; do echo ours >/mnt/$name/file; stat /mnt/$name; done"
    leave_before_it_is_noted(lab, exports.values(), lambda: lab.run(fill))
    point(twins)
    for name in exports:
        assert "not moving to" in lab.wait_for(name, "blocked")["reason"]
    for export in exports.values():
        export.server.move()
    point(exports)
    for name, export in exports.items():
        lab.wait_for(name, address=export.server.address)
        assert lab.read(f"/mnt/{name}/file") == "ours\n"


@pytest.mark.slow
def test_an_idle_export_that_squashes_root_and_is_changed_on_the_server(lab, scenario):
    for version in ("3", "4.2"):
        export = lab.server().export(options="root_squash")
        export.write("hers", "")
        lab.run(f"chown 1000:1000 {export.on_disk()}; chmod 700 {export.on_disk()}")
        scenario.add(f"v{version}", f"vers={version}", export, named=True)
    # Nobody may look into this one, so there is only its root handle to go by.
    closed = lab.server().export(fsid=uuid.uuid4(), options="root_squash")
    lab.run(f"chmod 700 {closed.on_disk()}")
    scenario.add("closed", "vers=3", closed, named=True)
    scenario.start(writers=False)

    def change():
        for volume in scenario.volumes:
            volume.export.write("later", "")

    leave_before_it_is_noted(lab, scenario.volumes, change)
    twins = [twin_of(lab, volume.export, "hers", "later") for volume in scenario.volumes]
    refuses_the_twins_and_follows(lab, scenario, twins)


def test_a_user_who_writes_where_squashed_root_may_not_look(lab, scenario):
    def furnish(export):
        lab.run(["install", "-d", "-m", "700", "-o", "1000", export.on_disk("private")])
        return export

    for version in ("3", "4.0", "4.2"):
        export = furnish(lab.server().export(options="root_squash,subtree_check"))
        scenario.add(f"v{version}", f"vers={version}", export, named=True)
    scenario.start(writers=False)
    for volume in scenario.volumes:
        volume.writer = lab.writer(volume.mountpoint, name="private/records", under=USER)
        volume.server.remove_address()

    twins = [furnish(twin_of(lab, volume.export)) for volume in scenario.volumes]
    for twin in twins:
        twin.write("private/records", "somebody else's")
    refuses_the_twins_and_follows(lab, scenario, twins)
    scenario.verify()


def test_on_sdc_nfs_a_rename_over_a_noted_file_and_a_reboot_change_nothing(lab, scenario):
    export = lab.server("sdc-nfs").export()
    export.write("config", "old")
    volume = scenario.add(export=export, named=True)
    scenario.start()
    assert "nolock" in lab.mounts()["/mnt/data"]

    rename = "echo new >/mnt/data/next; mv /mnt/data/next /mnt/data/config"
    leave_before_it_is_noted(lab, [volume], lambda: lab.run(rename))
    export.server.restart(new_fsid=True)
    twin = lab.server("sdc-nfs").export()
    twin.write("config", "old"), twin.write("records", "")

    refuses_the_twins_and_follows(lab, scenario, [twin])
    volume.writer.verify(export)
    assert lab.read("/mnt/data/config") == "new\n"


def test_a_file_that_is_only_mapped_is_evidence_and_has_a_holder(lab, scenario):
    """The folder is changed on the server, and the guest's own cache has expired."""
    volume = scenario.add(options="vers=3,lookupcache=none", named=True)
    scenario.start(writers=False)
    lab.write("/tmp/mapper.py", MAPPER)
    mapper = None

    def change():
        nonlocal mapper
        mapper = lab.spawn("exec python3 -SI /tmp/mapper.py /mnt/data/mapped")
        lab.wait_until(mapper.output)
        volume.export.write("later", "")

    leave_before_it_is_noted(lab, [volume], change)
    refuses_the_twins_and_follows(lab, scenario, [twin_of(lab, volume.export, "mapped")])

    assert f"python3 ({mapper.pid})" in lab.guestinit("remount", "data").stderr
    lab.write("/tmp/go", "")
    mapper.wait()
    assert volume.export.read("mapped") == "mapped"


@pytest.fixture
def delegating(lab, scenario):
    """Writers on a server with a lease of a minute, which has just moved. Yields its delegations
    from before and after.

    Linux's server hands out write delegations from 6.6, and recalls them for a file's times only
    in later releases. The default guest's are read delegations: see GUESTINIT_LAB_SUITE.
    """
    server = lab.server("default")
    server.stop()
    server.start(grace=False, lease=60)
    for version in ("4.0", "4.1", "4.2"):
        scenario.add(f"v{version}", f"vers={version}", server.export(f"/exports/{version}"), True)
    scenario.start()

    def delegations():
        states = server.run("cat /proc/fs/nfsd/clients/*/states").stdout
        return {line for line in states.splitlines() if "type: deleg" in line}

    before = lab.wait_until(delegations)
    server.move()
    for volume in scenario.volumes:
        scenario.announce(volume, server.address)
    for volume in scenario.volumes:
        scenario.arrived(volume, timeout=30)
    yield before, delegations()
    lab.spoiled = True


@pytest.mark.core
@pytest.mark.reboots
def test_the_proof_recalls_no_delegation_and_the_server_can_after_a_move(lab, scenario, delegating):
    before, after = delegating
    assert before <= after
    assert "not ready" not in lab.daemon.log()
    oldest, *others = scenario.volumes
    for volume in others:
        lab.run(f": >>{volume.export.on_disk('records')}", timeout=20)
    scenario.verify(*others)

    # On 4.0 the server calls back from the address that it has lost, and waits out the lease.
    assert not oldest.export.rival_can_lock("records")
    oldest.writer.stop(timeout=3 * 60)
    oldest.writer.verify(oldest.export)
    assert oldest.writer.lock_events() == ["changed"]
    assert oldest.export.rival_can_lock("records")
