"""The packages, in chroots. test_in_the_lab.py has them at work."""

import filecmp
import os
import subprocess

import pytest

from guestinit import __version__
from tests.images.built import BUNDLE, BUNDLED_DEB, CHECKOUT, DEB, NAME, RPM, SDIST, WHEEL

VERSION = f"guestinit {__version__}\n"
LEFT = "find /etc /opt /usr /var/lib/guestinit /var/svc -name '*guestinit*' 2>/dev/null || true"
ENABLED = "systemctl is-enabled guestinit guestinit-boot"


@pytest.mark.downloads
@pytest.mark.timeout(900)
def test_another_build_gives_the_same_bytes(tmp_path):
    settings = [f"DIST={tmp_path}", f"COMMIT={os.environ['GUESTINIT_TEST_IMAGES']}"]
    targets = ["wheel", "sdist", "deb", "deb-bundled", "bundle", "rpm"]
    make = ["make", "-C", CHECKOUT, *settings, *targets]
    subprocess.run(make, check=True, umask=0o077, env={**os.environ, "TZ": "Asia/Tokyo"})
    names = [path.name for path in (WHEEL, SDIST, DEB, BUNDLED_DEB, BUNDLE, RPM)]
    assert filecmp.cmpfiles(tmp_path, WHEEL.parent, names, shallow=False) == (names, [], [])


def test_the_deb_installs_in_a_chroot_and_purges(debian):
    debian.inside(f"""
        dpkg --install /dist/{DEB.name}
        if pgrep -f 'guestinit (run|boot)$'; then exit 1; fi
        test ! -e /run/guestinit
        test -e /usr/share/man/man1/guestinit-status.1.gz
        test -e /usr/share/bash-completion/completions/guestinit
    """)
    assert debian.inside("guestinit --version").stdout == VERSION
    assert debian.inside(ENABLED).stdout.split() == ["enabled", "enabled"]
    debian.inside("guestinit pause || true; test -s /etc/guestinit/overrides.json")
    debian.inside("dpkg --purge guestinit")
    assert debian.inside(LEFT).stdout == ""


def test_the_bundled_deb_needs_only_python_and_gives_way_to_the_other(debian):
    debian.inside(
        "cp -a /usr/lib/python3/dist-packages /tmp; rm -r /usr/lib/python3/dist-packages/*"
    )
    debian.inside(f"apt-get install -y /dist/{BUNDLED_DEB.name}; guestinit --help")
    assert debian.inside(ENABLED).stdout.split() == ["enabled", "enabled"]
    assert list(debian.path("/usr/share/guestinit/lib/pyroute2/__pycache__").iterdir())
    debian.inside(f"cp -a /tmp/dist-packages /usr/lib/python3; apt-get install -y /dist/{DEB.name}")
    assert debian.inside("guestinit --version").stdout == VERSION
    assert not debian.path("/usr/share/guestinit").exists()


@pytest.mark.parametrize("has_old_python3", [False, True], ids=["as RHEL 9", "as RHEL 8"])
def test_the_rpm_installs_upgrades_and_erases(debian, has_old_python3):
    if has_old_python3:
        debian.write("/usr/bin/python3.6", "#!/bin/sh\nexit 1\n")
        debian.inside("ln -sf python3.6 /usr/bin/python3")
    rpm = f"rpm --root {debian.root} --nodeps"
    debian.outside(f"{rpm} --install {RPM}; {rpm} --upgrade --force {RPM}")
    assert debian.inside("guestinit --version").stdout == VERSION
    assert debian.inside(ENABLED).stdout.split() == ["enabled", "enabled"]
    assert list(debian.path("/usr/lib/guestinit/lib/guestinit/__pycache__").iterdir())
    debian.outside(f"{rpm} --erase guestinit")
    assert debian.inside(LEFT).stdout == ""


@pytest.fixture
def installer(debian):
    """Runs the bundle's installer from outside the tree, which has only Python itself."""
    debian.inside("rm -r /usr/lib/python3/dist-packages/*")
    debian.outside(f"tar -xf {BUNDLE} -C {debian.folder}")

    def run(options="", status=0):
        script = f"{debian.folder}/{NAME}/install.sh --root {debian.root} {options}"
        return debian.outside(script, status)

    return run


def test_the_bundle_needs_only_python_and_compiles_nothing_at_a_start(debian, installer):
    assert "brand kvm, init systemd" in installer().stdout
    installer()
    assert debian.inside(ENABLED).stdout.split() == ["enabled", "enabled"]
    written = debian.inside("""
        touch /tmp/before
        guestinit plan --json >/dev/null || [ $? = 3 ]
        guestinit --help >/dev/null
        find /opt -newer /tmp/before
    """)
    assert written.stdout == ""
    installer("--uninstall")
    debian.inside("rm -rf /var/lib/guestinit")
    assert debian.inside(LEFT).stdout == ""


@pytest.mark.parametrize(
    ("dress", "found", "wired"),
    [
        ("mkdir /native", "brand lx, init systemd", "/etc/systemd/system/guestinit.service"),
        ("rm /sbin/init", "brand kvm, init sysvinit", "/etc/rc2.d/S01guestinit"),
        ("mkdir /etc/svc", "brand smartos, init smf", "/var/svc/manifest/site/guestinit.xml"),
    ],
)
def test_the_installer_knows_the_system(debian, installer, dress, found, wired):
    debian.inside(dress)
    assert found in installer().stdout
    debian.inside(f"test -e {wired}")
    assert debian.inside("PATH=$PATH:/opt/local/bin guestinit --version").stdout == VERSION
    installer("--uninstall")
    assert debian.inside(LEFT).stdout == ""


def test_the_installer_enables_openrc_services(debian, installer):
    debian.inside("rm /sbin/init; touch /sbin/openrc-run")
    debian.stand_in("rc-update")
    debian.inside("cp /usr/local/sbin/rc-update /sbin")
    assert "init openrc" in installer().stdout
    assert debian.path("/etc/init.d/guestinit").read_text().startswith("#!/sbin/openrc-run")
    assert debian.calls() == [
        f"rc-update --quiet add {name} default" for name in ("guestinit-boot", "guestinit")
    ]


def test_the_installer_refuses_what_is_wrong_and_changes_nothing(debian, installer):
    assert "there is no init upstart" in installer("--init upstart", 2).stderr
    assert "--python needs a value" in installer("--python", 2).stderr
    assert "/bin/false" in installer("--python /bin/false/python3", 1).stderr
    assert "no bundle is installed" in installer("--uninstall", 1).stderr
    debian.inside("rm /usr/bin/python3*")
    assert "found no Python 3.9" in installer(status=1).stderr
    assert debian.inside(LEFT).stdout == ""
    debian.inside("touch /usr/bin/guestinit")
    assert "comes from a package" in installer(status=1).stderr
