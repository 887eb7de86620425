import subprocess
import sys


def loaded_by(modules):
    program = f"import sys, guestinit.brands.kvm, {modules}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_agent_starts_without_the_heavy_libraries():
    loaded = loaded_by("guestinit.cli.passes")
    assert "guestinit.agent.loop" in loaded
    assert not {"dns", "ssl", "http", "pyroute2", "tenacity", "cryptography"} & loaded


def test_status_loads_nothing_that_only_an_agent_needs():
    loaded = loaded_by("guestinit.cli.looking")
    assert "guestinit.status.published" in loaded
    assert not {f"guestinit.{name}" for name in ("front", "plan", "sources", "addresses")} & loaded


A_LOOKUP = """
import socket, sys
from guestinit.config import DnsSettings
from guestinit.errors import GuestinitError
from guestinit.sources.dns import resolver
with socket.socket(type=socket.SOCK_DGRAM) as silent:
    silent.bind(("127.0.0.1", 0))
    resolver.TIMEOUT = 0.01
    asker = resolver.Resolver(DnsSettings(nameservers=(silent.getsockname(),)))
    asker.reload()
    try:
        asker.resolve("nas.test.", "", (), False)
    except GuestinitError:
        print(*sys.modules)
"""


def test_a_lookup_loads_none_of_dnspythons_transports():
    loaded = set(subprocess.check_output([sys.executable, "-c", A_LOOKUP], text=True).split())
    assert "dns.message" in loaded
    assert not {"ssl", "dns.query", "dns.resolver", "dns.quic"} & loaded
