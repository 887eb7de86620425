"""What `doctor` says about a Linux guest's init system."""

import pytest

from guestinit.brands import wiring

# A sign that it runs, where a service's file goes, and the link that enables it.
LAYOUTS = {
    "systemctl enable": (
        "run/systemd/system/x",
        "lib/systemd/system/{}.service",
        "etc/systemd/system/multi-user.target.wants/{}.service",
    ),
    "rc-update add": ("run/openrc/softlevel", "etc/init.d/{}", "etc/runlevels/default/{}"),
    "update-rc.d": ("etc/rc2.d/README", "etc/init.d/{}", "etc/rc2.d/S02{}"),
}


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@pytest.mark.parametrize("command", LAYOUTS)
def test_each_step_of_an_installation_is_named(tmp_path, command):
    sign, file, link = LAYOUTS[command]
    # Debian keeps these folders under every init system.
    place(tmp_path / "etc/rc2.d/README").touch()
    place(tmp_path / sign).touch()
    services = ("guestinit-boot", "guestinit")
    assert all("not installed" in check.detail for check in wiring.checks(tmp_path))

    for service in services:
        place(tmp_path / file.format(service)).touch()
    assert all(check.fix.startswith(command) for check in wiring.checks(tmp_path))

    for service, expected in zip(services, ([True, False], [True, True])):
        place(tmp_path / link.format(service)).symlink_to("/" + file.format(service))
        assert [check.ok for check in wiring.checks(tmp_path)] == expected


def test_a_masked_unit_is_not_enabled(tmp_path):
    for pattern in LAYOUTS["systemctl enable"]:
        place(tmp_path / pattern.format("guestinit")).touch()
    (tmp_path / "etc/systemd/system/guestinit.service").symlink_to("/dev/null")
    assert wiring.checks(tmp_path)[1].fix.startswith("systemctl unmask guestinit")


def test_an_unknown_init_system_is_told_what_to_run(tmp_path):
    (check,) = wiring.checks(tmp_path)
    assert not check.ok
    assert "guestinit boot" in check.fix
