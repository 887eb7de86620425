"""A planned move costs the mount no right."""

import pytest

from tests.lab.versions import Versions


@pytest.mark.parametrize(
    ("option", "is_idle"),
    [
        ("root_squash", False),
        ("ro", True),
        pytest.param("root_squash", True, marks=pytest.mark.slow),
        pytest.param("ro", False, marks=pytest.mark.slow),
    ],
)
def test_a_move_to_a_network_with_fewer_rights_waits_until_they_are_given(lab, option, is_idle):
    versions = Versions(lab, "default")
    versions.each(lambda volume: volume.export.restrict("other", option))
    versions.start(writers=False) if is_idle else versions.start_writers()
    homes = [volume.server.address for volume in versions.volumes]

    versions.each(lambda volume: volume.server.add_address(subnet="other"))
    assert versions.check(versions.volumes) == [(3, "fewer-rights", "same-server")] * 3
    versions.point_at(versions.volumes)
    lab.daemon.refresh()
    for volume, home in zip(versions.volumes, homes):
        assert volume.server.address in lab.wait_for(volume.name, "blocked", address=home)["reason"]
    versions.in_each_mount("echo still >still")
    assert not versions.changes()

    versions.each(lambda volume: volume.export.restrict("other", "rw"))
    lab.daemon.refresh()
    versions.arrive_at(versions.volumes)
    versions.in_each_mount("echo again >again")
    if not is_idle:
        versions.verify_writers()
