import pytest

from tests.lab.scenario import Scenario


@pytest.fixture
def scenario(lab):
    return Scenario(lab)
