import subprocess
import sys

PROGRAM = """
import pathlib, sys
from guestinit import brands, config
from guestinit.cli import looking

brands.machine(config.Config(brand="kvm", run_dir=pathlib.Path(sys.argv[1])))
print(*sys.modules)
"""


def test_status_loads_nothing_that_only_an_agent_needs(tmp_path):
    loaded = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True).split()
    agents = {"front", "runtime.child", "plan", "sources", "brands.kvm"}
    assert "guestinit.status.published" in loaded
    assert not {"ctypes", *(f"guestinit.{name}" for name in agents)}.intersection(loaded)
