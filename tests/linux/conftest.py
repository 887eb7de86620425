import shutil

import pytest

from guestinit.brands.kvm import Kvm
from guestinit.config import Config
from guestinit.model import Move
from tests.linux.kernel import Kernel


class Agent:
    """Drives the Linux brand as the daemon would."""

    def __init__(self, kernel):
        self._kernel = kernel
        self.run_dir = kernel.root / "run"
        self.start()

    def start(self, strategy="auto"):
        """As a new process."""
        self._kernel.revive()
        self.brand = Kvm(Config(run_dir=self.run_dir, strategy=strategy), self._kernel.root)

    def lose_files(self):
        shutil.rmtree(self.run_dir, ignore_errors=True)

    def sees(self, mounted):
        (mount,) = (m for m in self.brand.observe().nfs if m.mountpoint == mounted.path)
        return mount

    def plan(self, mounted, address, **how):
        group = self.sees(mounted).group
        return Move(tuple(m for m in self.brand.observe().nfs if m.group == group), address, **how)

    def move(self, mounted, address, **how):
        self.brand.move([self.plan(mounted, address, **how)])
        self.tidy()

    def tidy(self):
        self.brand.tidy([], table := self.brand.survey())
        self.brand.prepare(table)

    def is_stranded(self, mounted):
        return f"0:{mounted.device}" in self.brand.survey().stranded


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return Kernel(tmp_path, monkeypatch)


@pytest.fixture
def agent(kernel):
    return Agent(kernel)
