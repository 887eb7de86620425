import pytest

from tests.lab.scenario import Scenario
from tests.lab.zone import Zone


@pytest.fixture
def scenario(lab):
    return Scenario(lab)


@pytest.fixture
def zone(lab, brand):
    zone = Zone(lab, brand)
    yield zone
    zone.close()
