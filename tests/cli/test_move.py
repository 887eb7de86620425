"""`guestinit move`, where there is nothing to move."""

from guestinit.inputs.fstab import lines_with
from tests.cli.schemas import validate

FSTAB = """
192.0.2.1:/a /a nfs defaults
#192.0.2.1:/b /b nfs defaults
192.0.2.10:/c /c nfs defaults
files:/d /d nfs4 ro,addr=192.0.2.1
//192.0.2.1/e /e cifs addr=192.0.2.1
[2001:DB8:0::1]:/f /f nfs
files:/g /g nfs ro # was addr=192.0.2.1
192.0.2.1:/h\xa0/h\xa0NFS ro, noauto
192.0.2.1:/i - /i nfs - yes -
"""


def test_the_lines_that_have_an_address():
    assert [[*lines_with(at, FSTAB)] for at in ("192.0.2.1", "2001:db8::1")] == [[2, 5, 9, 10], [7]]


def test_it_says_why_and_asks_no_source(guest):
    guest.publish(guest.volume("data"))
    (guest.folder / "hosts").write_text("192.0.2.10 files.example.test\n")
    for new, cause in [("192.0.2.11", "not-mounted"), ("files.example.test", "no-address")]:
        outcome = validate("move", guest.json(f"move 192.0.2.10 {new}", expect=3), exact=True)
        assert outcome["cause"] == cause
    assert "nothing is mounted from" in guest.run("move 192.0.2.10 192.0.2.11", expect=3).stdout
    guest.run("move 192.0.2.10 192.0.2.10", expect=2)
    assert guest.metadata.requests == []
