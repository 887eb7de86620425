"""The init files, as far as they can be tried without booting. The lab boots Linux's."""

import os
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.lab.waiting import wait_until

BRANDS = Path(__file__).parents[2] / "brands"
MANIFEST = BRANDS / "smartos/guestinit.xml"
METHOD = BRANDS / "smartos/guestinit-method"
UNITS = sorted(BRANDS.glob("kvm/systemd/*"))
DTD = Path(os.environ.get("SERVICE_BUNDLE_DTD", "/usr/share/lib/xml/dtd/service_bundle.dtd.1"))


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture
def shell(tmp_path):
    """Runs shell code beside programs that print what they are given, and returns its output."""

    def run(code, status=0, **outputs):
        programs = {name: f"echo '{text}'" for name, text in outputs.items()}
        programs["guestinit"] = f'echo "ran $*"; exit {status}'
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        # A script that sets its own PATH must not find a real guestinit.
        code = code.replace("\nPATH=", "\nIGNORED=")
        environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        return subprocess.run(["sh", "-c", code], env=environment, capture_output=True, text=True)

    return run


def script(path, action):
    return f"set -- {action}\n{(BRANDS / path).read_text()}"


def openrc(action, going_down=""):
    library = 'ebegin() { :; }; eend() { return $1; }; yesno() { [ "$1" = YES ]; }\n'
    text = (BRANDS / "kvm/openrc/guestinit-boot").read_text()
    return f"RC_GOINGDOWN={going_down}\n{library}{text}\n{action}"


def test_stopping_unmounts_only_when_the_system_goes_down(shell):
    unit = (BRANDS / "kvm/systemd/guestinit-boot.service").read_text()
    exec_stop = unit.partition("ExecStop=")[2].partition("\n")[0].replace("$$", "$")
    sysvinit, smf = script("kvm/sysvinit/guestinit-boot", "stop"), script(METHOD, "shutdown")
    who = "   .       run-level {0}  Jun  5 10:06     {0}      0  6"
    cases = [
        (exec_stop, "systemctl", ["stopping"], ["running", "degraded", "starting", ""]),
        (sysvinit, "runlevel", ["2 0", "2 6"], ["N 2", "2 1", "unknown"]),
        (openrc("stop"), "runlevel", ["2 0", "2 6"], ["N 2", ""]),
        (smf, "who", [*map(who.format, "056")], [who.format(3), ""]),
    ]
    for code, program, down, up in cases:
        for state in down + up:
            result = shell(code, **{program: state})
            assert result.stdout == ("ran shutdown\n" if state in down else ""), (program, state)
            assert result.returncode == 0
    assert shell(openrc("stop", "YES")).stdout == "ran shutdown\n"


@pytest.mark.parametrize(
    "code",
    [script("kvm/sysvinit/guestinit-boot", "start"), openrc("start"), script(METHOD, "boot")],
    ids=["sysvinit", "openrc", "smf"],
)
def test_a_late_volume_does_not_fail_the_boot(shell, code):
    results = [shell(code, status) for status in (0, 3, 1, 2)]
    assert {result.stdout for result in results} == {"ran boot\n"}
    assert [result.returncode == 0 for result in results] == [True, True, False, False]


def test_smf_restarts_are_spaced(shell, tmp_path):
    code = f"GUESTINIT_PIDFILE={tmp_path}/pid\n{script(METHOD, 'run')}"
    (tmp_path / "sleep").symlink_to(shutil.which("echo"))
    assert [shell(code).stdout for _ in range(2)] == ["0\nran run\n", "5\nran run\n"]


def test_lx_has_the_same_files():
    assert (BRANDS / "lx").resolve() == (BRANDS / "kvm").resolve()


@needs("systemd-analyze")
def test_systemd_accepts_the_units_and_finds_no_cycle():
    command = ["systemd-analyze", "verify", "--man=no", *UNITS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "guestinit" not in result.stderr
    assert result.returncode == 0


def test_no_unit_has_a_mount_namespace_of_its_own():
    private = ("Private", "Protect", "ReadOnly", "ReadWrite", "Inaccessible", "Bind", "MountFlags")
    lines = [line for unit in UNITS for line in unit.read_text().splitlines()]
    assert "Type=notify" in lines
    assert not [line for line in lines if line.startswith(private)]


@needs("shellcheck")
def test_the_scripts_are_portable_shell():
    scripts = [*BRANDS.glob("kvm/openrc/*"), *BRANDS.glob("kvm/sysvinit/*"), METHOD]
    scripts.append(BRANDS / "smartos/install.sh")
    assert all(os.access(path, os.X_OK) for path in scripts)
    subprocess.run(["shellcheck", "--severity=warning", *scripts], check=True)


def test_smf_repairs_vfstab_between_the_platform_and_the_nfs_client():
    boot, daemon, relay = ElementTree.parse(MANIFEST).getroot()

    def named(service, relation):
        return {fmri.get("value") for fmri in service.findall(f"{relation}/service_fmri")}

    assert "svc:/smartdc/mdata:fetch" in named(boot, "dependency")
    assert "svc:/network/nfs/client" in named(boot, "dependent")
    assert "svc:/site/guestinit-boot:default" in named(daemon, "dependency")
    for service in (boot, daemon, relay):
        assert not [fmri for fmri in named(service, "dependency") if "multi-user" in fmri]
        assert {link.get("restart_on") for link in service.findall("*[@grouping]")} == {"none"}
        for method in service.findall("exec_method"):
            program, _, action = method.get("exec").partition(" ")
            assert program == ":kill" or f"\n{action})\n" in METHOD.read_text()


def test_the_manifests_elements_are_in_the_order_that_smf_requires():
    order = ["create_default_instance", "single_instance", "dependency", "dependent"]
    order += ["exec_method", "property_group", "template"]
    for service in ElementTree.parse(MANIFEST).getroot():
        tags = [element.tag for element in service]
        assert tags == sorted(tags, key=order.index)


@needs("xmllint")
@pytest.mark.skipif(not DTD.exists(), reason="set SERVICE_BUNDLE_DTD to a copy of illumos's DTD")
def test_the_manifest_is_valid():
    subprocess.run(["xmllint", "--nonet", "--noout", "--dtdvalid", DTD, MANIFEST], check=True)


def test_sysvinit_supervises_one_daemon(tmp_path):
    log, daemon, init = tmp_path / "log", tmp_path / "bin/guestinit", tmp_path / "guestinit"
    daemon.parent.mkdir()
    daemon.write_text(
        f"#!/bin/sh\nexec >>{log}\ntrap 'echo reloaded' HUP\ntrap 'echo ended; exit' TERM\n"
        "echo $$\nfor _ in $(seq 600); do sleep 0.1; done\n"
    )
    text = (BRANDS / "kvm/sysvinit/guestinit").read_text()
    text = text.replace("\nPATH=", f"\nPATH={daemon.parent}:").replace("/run/", f"{tmp_path}/")
    init.write_text(text.replace("sleep 5", "sleep 0.1"))
    for program in (daemon, init):
        program.chmod(0o755)

    def service(action):
        # Under nohup it would inherit an ignored SIGHUP, which no shell can trap.
        command = ["env", "--default-signal=HUP", init, action]
        return subprocess.run(command, capture_output=True).returncode

    def line(number):
        wait_until(lambda: log.exists() and log.read_text().count("\n") >= number, "the daemon")
        return log.read_text().split()[number - 1]

    # A process id left from an earlier boot is somebody else's now.
    (tmp_path / "guestinit-supervisor.pid").write_text(str(os.getpid()))
    try:
        assert [service(action) for action in ("status", "start", "start", "status")] == [
            3,
            0,
            0,
            0,
        ]
        os.kill(int(line(1)), signal.SIGKILL)
        assert line(2).isdigit()
        assert (service("reload"), line(3)) == (0, "reloaded")
    finally:
        assert service("stop") == 0
    assert log.read_text().split()[3:] == ["ended"]
    assert [service("status"), service("stop")] == [3, 0]


SMF = """#!/bin/sh
# svcs, svccfg and svcadm, over a file that lists the services that the zone has.
echo "${0##*/} $*" >>calls
for fmri; do :; done
name=$(echo "$fmri" | sed 's,^svc:/,,; s,:default$,,; s,.*/manifest/,,; s,.xml$,,')
case ${0##*/} in
svccfg) echo "$name" >>services ;;
svcs) grep -qx "$name" services && echo online ;;
svcadm) [ "$1" = disable ] || grep -qx "$name" services ;;
esac
"""


@pytest.mark.parametrize("is_minimal", [False, True])
def test_an_image_gets_its_services_and_a_lock_manager_on_either_native_brand(tmp_path, is_minimal):
    locks = ["network/rpc/bind", "network/nfs/status", "network/nfs/nlockmgr"]
    present = [] if is_minimal else ["system/manifest-import", *locks]
    (tmp_path / "services").write_text("".join(f"{name}\n" for name in present))
    programs = {"uname": "#!/bin/sh\necho SunOS", "zonename": "#!/bin/sh", "guestinit": ""}
    for name, text in {**programs, **dict.fromkeys(["svcs", "svccfg", "svcadm"], SMF)}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    command = [BRANDS / "smartos/install.sh", "--image"]
    done = subprocess.run(command, cwd=tmp_path, env=path, capture_output=True)

    assert (done.returncode, done.stderr) == (0, b"")
    imported = (tmp_path / "services").read_text().split()[len(present) :]
    assert imported == (["site/guestinit", *locks] if is_minimal else [])
    assert (
        (tmp_path / "calls").read_text().endswith("enable -r svc:/network/nfs/nlockmgr:default\n")
    )
