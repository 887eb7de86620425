import base64
import gc
import json
import logging
import os
import re
import subprocess
import sys
import threading
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest

from guestinit.config import CloudApiSettings
from guestinit.sources.cloudapi.client import FetchError, list_volumes
from guestinit.sources.cloudapi.signing import sign
from tests.standins.cloudapi import CloudApi, write_certificate
from tests.standins.http_service import Reply, refusal

ROOT = Path(__file__).parents[2]
DATA = {"name": "data", "state": "ready", "filesystem_path": "192.0.2.10:/exports/data"}
FOUND = {"data": ("192.0.2.10", "/exports/data")}
FORMATS = ["RFC4716", "PEM", "PKCS8"]


def keygen(path, kind="ecdsa", *options, passphrase=""):
    command = ["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path, *options]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    return path


def public(key):
    return Path(f"{key}.pub").read_text()


@pytest.fixture
def api(tmp_path):
    with CloudApi(volumes=[DATA], tls=write_certificate(tmp_path / "ca.pem", "127.0.0.1")) as api:
        yield api


@pytest.fixture
def settings(api, tmp_path):
    key = keygen(tmp_path / "key")
    api.add_key(public(key))
    return CloudApiSettings(api.url, "acme", key, ca_file=tmp_path / "ca.pem")


def failure(settings, **changes):
    with pytest.raises(FetchError) as caught:
        list_volumes(settings._replace(**changes))
    return caught.value


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("kind", ["rsa 2048", "ecdsa 256", "ecdsa 384", "ecdsa 521"])
def test_every_key_that_ssh_keygen_writes_is_accepted(api, settings, tmp_path, kind, form):
    kind, bits = kind.split()
    key = keygen(tmp_path / "other", kind, "-b", bits, "-m", form)
    api.add_key(public(key))
    assert list_volumes(settings._replace(key=key)) == FOUND
    assert len(api.requests) == 1


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_openssl_and_ssh_keygen_agree_with_the_signature_and_fingerprint(tmp_path, kind):
    key = keygen(tmp_path / "key", kind, "-m", "PEM")
    header = sign(key, "/acme", "/acme/volumes", "today")[0]
    given = dict(re.findall(r'(\w+)="([^"]*)"', header))
    (tmp_path / "signature").write_bytes(base64.b64decode(given["signature"]))
    subprocess.run(
        ["openssl", "dgst", "-sha256", "-prverify", key, "-signature", tmp_path / "signature"],
        input=b"(request-target): get /acme/volumes\ndate: today",
        check=True,
    )
    listing = subprocess.check_output(["ssh-keygen", "-l", "-E", "md5", "-f", key], text=True)
    assert given["keyId"] == "/acme/keys/" + listing.split()[1].removeprefix("MD5:")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_pasted_through_windows_is_the_same_key(tmp_path, form, encoding):
    key = keygen(tmp_path / "key", "ecdsa", "-m", form)
    fingerprint = sign(key, "", "", "")[1]
    key.write_bytes("\r\n".join(f"  {x} " for x in key.read_text().splitlines()).encode(encoding))
    assert sign(key, "", "", "")[1] == fingerprint


@pytest.mark.parametrize("form", FORMATS)
def test_an_encrypted_key_is_named_as_such(api, settings, tmp_path, form):
    key = keygen(tmp_path / "locked", "ecdsa", "-m", form, "-a", "1", passphrase="sesame")
    assert "has a passphrase" in str(failure(settings, key=key))
    assert not api.requests


def test_unusable_key_files_say_what_is_wrong(api, settings, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for key, cause in [
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "fifo", "not a private key"),
        (tmp_path / "ca.pem", "not a private key"),
        (tmp_path / "key.pub", "is a public key"),
        (keygen(tmp_path / "ed", "ed25519"), "must be RSA"),
    ]:
        message = str(failure(settings, key=key))
        assert cause in message
        assert str(key) in message
    assert not api.requests


@pytest.mark.parametrize("form", FORMATS)
def test_no_part_of_a_damaged_key_reaches_a_message_or_log(settings, tmp_path, form, caplog):
    caplog.set_level(logging.DEBUG)
    key = keygen(tmp_path / "damaged", "ecdsa", "-m", form)
    lines = key.read_text().splitlines()
    for lost in range(len(lines)):
        key.write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
        error = failure(settings, key=key)
        shown = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        assert not any(line[:12] in shown + caplog.text for line in lines[1:-1])


def test_without_cryptography_the_error_says_what_to_install():
    script = """
import pathlib, sys
sys.modules["cryptography"] = None
from guestinit.config import CloudApiSettings
from guestinit.sources.cloudapi.client import FetchError, list_volumes
try:
    list_volumes(CloudApiSettings("https://127.0.0.1:1", "acme", pathlib.Path("key")))
except FetchError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert "guestinit[cloudapi]" in said


def test_an_unknown_key_is_refused_with_its_fingerprint(settings, tmp_path):
    key = keygen(tmp_path / "stranger")
    message = str(failure(settings, key=key))
    assert "401" in message
    assert sign(key, "", "", "")[1] in message


def test_the_stand_in_refuses_a_signature_made_for_another_request(api, settings):
    def change_target(request):
        request.target = "/my/volumes"

    api.intercept = change_target
    assert "401" in str(failure(settings))


def test_a_sub_user_needs_a_role(api, settings):
    api.add_key(public(settings.key), user="guest")
    assert "user guest of account acme is enabled" in str(failure(settings, user="guest"))
    api.readers.add("guest")
    assert list_volumes(settings._replace(user="guest")) == FOUND


@pytest.mark.parametrize(("offset", "words"), [(900, "behind"), (-900, "ahead of")])
def test_a_wrong_clock_is_blamed(api, settings, offset, words):
    api.clock_offset = offset
    assert re.search(rf"clock is \d+ s {words} CloudAPI's", str(failure(settings)))


def test_the_accounts_throttle_is_reported_and_not_retried(api, settings):
    api.rate, api.burst = 0, 2
    assert list_volumes(settings) == list_volumes(settings) == FOUND
    error = failure(settings)
    assert "429" in str(error)
    assert (error.retry_after, len(api.requests)) == (None, 3)


@pytest.mark.parametrize("status", [420, 429, 503])
def test_retry_after_is_passed_on_in_both_forms(api, settings, status):
    # The date counts from the server's clock, which here is decades behind ours.
    dates = {"Date": formatdate(1e9, usegmt=True), "Retry_After": formatdate(1e9 + 90, usegmt=True)}
    for headers, delay in [({}, None), ({"Retry_After": "17"}, 17), (dates, 90)]:
        api.script.append(refusal(status, "Busy", "later", **headers))
        assert failure(settings).retry_after == delay
    assert len(api.requests) == 3


def test_an_untrusted_or_misnamed_server_never_sees_a_signature(api, settings, tmp_path):
    assert "set ca_file" in str(failure(settings, ca_file=None))
    assert "mismatch" in str(failure(settings, url=f"https://localhost:{api.port}"))
    assert "No such file" in str(failure(settings, ca_file=tmp_path / "absent"))
    assert "no PEM certificate" in str(failure(settings, ca_file=settings.key))
    assert not api.requests


def test_a_redirect_is_not_followed(api, settings):
    with CloudApi() as elsewhere:
        api.script.append(Reply(307, b"", {"Location": elsewhere.url + "/acme/volumes"}))
        assert "redirect" in str(failure(settings))
        assert not elsewhere.requests


@pytest.mark.parametrize("body", [b"", b"<html>", b'[{"name": "da', b"{}", b"null", b"[1, []]"])
def test_a_malformed_reply_is_an_error_and_not_an_empty_list(api, settings, body):
    api.script.append(Reply(200, body))
    assert "the reply is not" in str(failure(settings))


def test_only_ready_volumes_with_an_address_are_listed(api, settings):
    odd = [None, 7, "undefined:/x", "192.0.2.1", "-o:/x", "192.0.2.1:/a\nb", "fe80::1%a b:/x"]
    listed = [
        DATA,
        {**DATA, "state": "deleting", "filesystem_path": "192.0.2.99:/exports/data"},
        {"name": "new", "state": "creating"},
        {**DATA, "name": "six", "filesystem_path": "2001:DB8::0:1:/zones/a/data/"},
        "junk",
        *({**DATA, "name": "odd", "filesystem_path": path} for path in odd),
    ]
    api.script.append(Reply(200, listed))
    assert list_volumes(settings) == {**FOUND, "six": ("2001:db8::1", "/zones/a/data")}


def test_the_stand_in_runs_alone_and_rereads_its_file(tmp_path):
    key, listed, ca = keygen(tmp_path / "key"), tmp_path / "volumes.json", tmp_path / "ca.pem"
    command = [sys.executable, "-m", "tests.standins.cloudapi", "--listen", "127.0.0.1:0"]
    command += ["--public-key", f"{key}.pub", "--volumes", listed, "--tls", ca]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            settings = CloudApiSettings(server.stdout.readline().strip(), "acme", key, ca_file=ca)
            for volumes, found in [([DATA], FOUND), ([{**DATA, "state": "failed"}], {})]:
                listed.write_text(json.dumps(volumes))
                assert list_volumes(settings) == found
        finally:
            server.kill()


@pytest.mark.endurance
def test_thousands_of_failing_calls_leave_nothing_behind(tmp_path):
    """The server has a process of its own, so all that is counted here is the client's."""
    key, stranger = keygen(tmp_path / "key"), keygen(tmp_path / "stranger")
    ca, _ = write_certificate(tmp_path / "other.pem", "127.0.0.1")
    command = [sys.executable, "-m", "tests.standins.cloudapi", "--listen", "127.0.0.1:0"]
    command += ["--public-key", f"{key}.pub", "--volumes", "unused", "--tls", tmp_path / "ca.pem"]

    def fail(rounds):
        for _ in range(rounds):
            for changes in cases:
                failure(refused, **changes)
        gc.collect()
        return len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count()

    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            refused = CloudApiSettings(url, "acme", stranger, ca_file=tmp_path / "ca.pem")
            plain = url.replace("https", "http")
            cases = [{}, {"key": tmp_path / "absent"}, {"ca_file": ca}, {"url": plain}]
            before, after = fail(20), fail(500)
        finally:
            server.kill()
    assert after[0] - before[0] < 200
    assert after[1] <= before[1]
    assert after[2] <= before[2]
