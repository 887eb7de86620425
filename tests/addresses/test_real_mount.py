"""What only a real NFS client shows: it carries on from another address."""

import pytest

from tests.addresses.namespaces import listed

FLOATING, SERVER = "198.51.100.7/24", "198.51.100.9"


@pytest.mark.parametrize("version", ["3", "4.1"])
@pytest.mark.slow
def test_a_writer_outlives_the_address_that_its_mount_was_using(lab, version):
    def statuses():
        return (lab.daemon.published() or {}).get("addresses")

    def wait_for(*states):
        lab.wait_until(lambda: [a["state"] for a in statuses() or ()] == [*states], statuses, 120)

    server = lab.server()
    export = server.export()
    router = server.address
    server.add_address(SERVER)
    lab.run("ip address del 198.51.100.2/24 dev eth0")
    lab.configure("[addresses]\nenabled = true\n")
    lab.metadata.values["guestinit:addresses"] = listed(FLOATING)
    lab.daemon.start()
    wait_for("attached")
    lab.mount(export.at(SERVER), "/mnt/data", f"vers={version}")
    writer = lab.writer("/mnt/data", lock=False)

    lab.metadata.values["guestinit:addresses"] = "[]"
    lab.guestinit("refresh")
    wait_for("detaching")
    writer.wait_for_progress()

    lab.run(f"ip route add default via {router}")
    wait_for()
    assert FLOATING not in lab.run("ip address").stdout
    writer.wait_for_progress(timeout=30)  # left to TCP, it would take minutes
    writer.verify(export)
