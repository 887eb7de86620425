import subprocess
import sys


def test_a_command_starts_without_the_heavy_libraries():
    program = "import sys, guestinit.cli, guestinit.brands.kvm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "guestinit.agent.loop" in loaded
    assert not {"dns", "ssl", "http", "pyroute2", "tenacity", "cryptography"}.intersection(loaded)
