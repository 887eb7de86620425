"""A host that translates its servers' addresses itself, and has other source ports for NFS."""

import pytest

from guestinit.model import KERNEL_PORTS, PROBE_PORTS

RESERVED = "sysctl -qw sunrpc.min_resvport={0} sunrpc.max_resvport={1}"


@pytest.fixture
def usual_ports_afterwards(lab):
    yield
    lab.run(RESERVED.format(KERNEL_PORTS[0], KERNEL_PORTS[-1]))


def offer_as_a_service(lab, server):
    """As kube-proxy does. The earlier service goes, and its connections with it."""
    service = lab.network.fresh_address()
    rule = f"ip daddr {service} dnat to {server.address}"
    chain = f"chain output {{ type nat hook output priority -100; {rule}; }}"
    lab.run(
        ["nft", f"table ip services; delete table ip services; table ip services {{ {chain}; }}"]
    )
    lab.dns.set("data.example.test", service)
    return service


@pytest.mark.core
def test_a_service_gets_a_new_address(lab, usual_ports_afterwards):
    lab.run(RESERVED.format(PROBE_PORTS[0], PROBE_PORTS[-1]))
    export = lab.server().export()
    offer_as_a_service(lab, export.server)
    lab.configure("[follow]\nenabled = true\n")
    lab.mount(export.at("data.example.test"), "/mnt/data", "vers=4.1")
    lab.daemon.start()
    writer = lab.writer("/mnt/data", pause=0.3)
    lab.wait_for("mnt-data", ready=True)

    export.server.move()
    lab.wait_for("mnt-data", address=offer_as_a_service(lab, export.server))
    writer.wait_for_progress()
    assert not export.rival_can_lock("records")
    writer.verify(export)
    lab.run("umount /mnt/data")  # while the service is there to answer
