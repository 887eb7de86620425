"""CloudAPI's ListVolumes, with its signature check and its throttle.

The behaviour follows sdc-cloudapi (lib/auth.js, lib/endpoints/volumes.js) and node-http-signature
(lib/parser.js). It needs only `cryptography`, so it also runs in a guest, from the project's root:

    python3 -m tests.standins.cloudapi --listen 127.0.0.1:8443 --account acme \\
        --public-key key.pub --volumes volumes.json --tls cert.pem
"""

import argparse
import base64
import datetime
import hashlib
import ipaddress
import json
import re
import time
from email.utils import parsedate_to_datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from tests.standins.http_service import Reply, Service, refusal

# The digests that http-signature 1.4.0 parses. SHA-384 is not one of them.
DIGESTS = {"sha1": hashes.SHA1, "sha256": hashes.SHA256, "sha512": hashes.SHA512}
PARAMETER = r'([A-Za-z]+)="([^"]*)"'
MAX_SKEW = 300


class CloudApi(Service):
    """`volumes` is a list of volume objects, or the Path of a JSON file read at each request."""

    def __init__(self, account="acme", volumes=(), rate=10, burst=30, **where):
        super().__init__(**where)
        self.account = account
        self.volumes = volumes
        self.readers = set()  # sub-users whose role lets them list volumes
        self.rate, self.burst = rate, burst
        self._keys = {}
        self._tokens, self._filled = burst, time.monotonic()

    def add_key(self, public_line, user=None):
        """Registers a .pub file's text with the account, or with one of its sub-users."""
        md5 = hashlib.md5(base64.b64decode(public_line.split()[1])).digest().hex(":")
        holder = f"/{self.account}/users/{user}" if user else f"/{self.account}"
        key = serialization.load_ssh_public_key(public_line.encode())
        self._keys[f"{holder}/keys/{md5}"] = key, user

    def answer(self, request):
        refused = self._authenticate(request)
        if refused:
            return refused
        if request.method != "GET" or request.segments[1:] != ["volumes"]:
            return refusal(404, "ResourceNotFound", f"{request.target} does not exist")
        if request.segments[0] not in (self.account, "my"):
            return refusal(403, "NotAuthorized", "not your account")
        if not self._take_token():
            return refusal(429, "TooManyRequests", f"the rate is {self.rate} a second")
        if set(request.query) - {"name", "size", "state", "type"}:
            return refusal(409, "InvalidArgument", "invalid parameter")
        stored = self.volumes
        listed = [
            volume
            for volume in (json.loads(stored.read_text()) if isinstance(stored, Path) else stored)
            if all(str(volume.get(name)) == value for name, value in request.query.items())
            and ("state" in request.query or volume.get("state") != "failed")
        ]
        return Reply(200, listed, {"x-resource-count": len(listed)})

    def _authenticate(self, request):
        denied = refusal(401, "InvalidCredentials", "the credentials are not valid")
        header = request.headers.get("Authorization")
        if header is None:
            return denied
        if not re.fullmatch(f"Signature {PARAMETER}(,{PARAMETER})*", header):
            return refusal(400, "InvalidHeader", "the Authorization header is malformed")
        given = dict(re.findall(PARAMETER, header))
        names = given.get("headers", "date").split(" ")
        values = {name.lower(): value for name, value in request.headers.items()}
        values["(request-target)"] = f"{request.method.lower()} {request.target}"
        if "date" not in names or not set(names) <= set(values):
            return refusal(400, "InvalidHeader", "a signed header is missing")
        if abs(parsedate_to_datetime(values["date"]).timestamp() - self.now()) > MAX_SKEW:
            return refusal(400, "InvalidHeader", f"clock skew is greater than {MAX_SKEW}s")
        key, user = self._keys.get(given.get("keyId"), (None, None))
        text = "\n".join(f"{name}: {values[name]}" for name in names)
        if not verifies(key, given.get("algorithm", ""), given.get("signature", ""), text):
            return denied
        if user and user not in self.readers:
            return refusal(403, "NotAuthorized", "no role allows listvolumes")
        return None

    def _take_token(self):
        now = time.monotonic()
        self._tokens = min(self.burst, self._tokens + (now - self._filled) * self.rate)
        self._filled = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def verifies(key, algorithm, signature, text):
    family, _, digest = algorithm.partition("-")
    try:
        signed = base64.b64decode(signature, validate=True), text.encode()
        if family == "rsa" and isinstance(key, rsa.RSAPublicKey):
            key.verify(*signed, padding.PKCS1v15(), DIGESTS[digest]())
        elif family == "ecdsa" and isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(*signed, ec.ECDSA(DIGESTS[digest]()))
        else:
            return False
    except (InvalidSignature, KeyError, ValueError):
        return False
    return True


def write_certificate(path, address):
    """A self-signed certificate for an address. Returns its path and its key's, for `tls=`."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stand-in")])
    now = datetime.datetime.now(datetime.timezone.utc)
    alternatives = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=30))
        .not_valid_after(now + datetime.timedelta(days=30))
        .add_extension(alternatives, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, key_path = serialization.Encoding.PEM, path.with_name(path.name + ".key")
    key_path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    path.write_bytes(certificate.public_bytes(pem))
    return path, key_path


def main():
    parser = argparse.ArgumentParser(description="Prints its URL once it listens, then requests.")
    parser.add_argument("--listen", required=True, metavar="ADDRESS:PORT")
    parser.add_argument("--account", default="acme")
    parser.add_argument("--public-key", required=True, type=Path)
    parser.add_argument("--volumes", required=True, type=Path, help="read at each request")
    parser.add_argument("--tls", type=Path, help="serve HTTPS, and write the certificate here")
    given = parser.parse_args()
    host, _, port = given.listen.rpartition(":")
    host = host.strip("[]")
    tls = given.tls and write_certificate(given.tls, host)
    api = CloudApi(given.account, given.volumes, host=host, port=int(port), tls=tls)
    api.add_key(given.public_key.read_text())
    api.intercept = lambda request: print(request.method, request.target, flush=True)
    print(api.url, flush=True)
    api.serve_forever()


if __name__ == "__main__":
    main()
