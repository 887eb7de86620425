"""What `doctor` says of the kernel's source ports, and of ending connections."""

import errno
import os

import pytest

from guestinit.linux import abilities, sockets
from guestinit.nfs import ports


@pytest.mark.parametrize(
    ("least", "most", "kernels", "probes", "warns"),
    [
        ("", "", (665, 1023), (640, 663), False),
        ("800", "900", (665, 1023), (640, 663), False),
        ("200", "1023", (200, 1023), (175, 198), False),
        ("665", "2000", (665, 2000), (640, 663), False),
        ("1", "1023", (26, 1023), (1, 24), True),
        ("665", "65535", (665, 32767), (640, 663), True),
    ],
)
def test_ours_lie_below_the_kernels(tmp_path, monkeypatch, least, most, kernels, probes, warns):
    monkeypatch.setattr(ports, "_kernels", ports.kernel_ports())  # to be put back
    settings = {"sunrpc/min_resvport": least, "sunrpc/max_resvport": most}
    for name, value in {**settings, "net/ipv4/ip_local_port_range": "32768\t60999"}.items():
        (path := tmp_path / "proc/sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    ports.learn(tmp_path)
    found = [(each[0], each[-1]) for each in (ports.kernel_ports(), ports.probe_ports())]
    assert found == [kernels, probes]
    assert abilities.checks(tmp_path)[1].warning == warns


@pytest.mark.parametrize(
    ("code", "warns"), [(errno.EOPNOTSUPP, True), (0, True), (errno.EPERM, False)]
)
def test_a_kernel_that_cannot_end_a_connection_is_warned_of(tmp_path, monkeypatch, code, warns):
    """One with no `tcp_diag` at all answers as if the socket had gone."""

    def destroy(_):
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(sockets, "destroy", destroy)
    check = abilities.checks(tmp_path)[0]
    assert (check.warning, "CONFIG_INET_DIAG_DESTROY" in (check.fix or "")) == (warns, warns)
