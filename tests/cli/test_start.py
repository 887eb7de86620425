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
