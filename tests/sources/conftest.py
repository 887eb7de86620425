import pytest

from tests.sources.rig import Dnsmasq, Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.host.close()


@pytest.fixture
def dns(rig):
    server = Dnsmasq(rig.folder)
    rig.configure("dns", nameservers=(("127.0.0.1", server.port),))
    yield server
    server.stop()
