import subprocess
import sys


def loaded_by(modules, then="pass"):
    program = f"import sys, {modules}; {then}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_agent_starts_without_the_heavy_libraries():
    loaded = loaded_by("guestinit.cli.passes, guestinit.brands.kvm")
    assert "guestinit.agent.loop" in loaded
    assert not {"dns", "ssl", "http", "pyroute2", "tenacity", "cryptography"} & loaded


def test_status_loads_nothing_that_only_an_agent_needs(tmp_path):
    config = f"guestinit.config.Config(brand='kvm', run_dir=pathlib.Path({str(tmp_path)!r}))"
    loaded = loaded_by("pathlib, guestinit.cli.report", f"guestinit.brands.machine({config})")
    assert "guestinit.status.published" in loaded
    agents = ("agent", "plan", "sources", "addresses", "brands.kvm")
    assert not {"ctypes", *(f"guestinit.{name}" for name in agents)} & loaded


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
