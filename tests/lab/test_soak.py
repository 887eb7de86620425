from tests.lab.soak import Soak


def test_a_short_soak(lab):
    soak = Soak(lab, seed=2)
    soak.run(events=10)
    assert soak.records and {"move", "kill", "lose_state"} <= soak.counts.keys()
