"""HTTP signatures as CloudAPI checks them, from a private key that ssh-keygen wrote.

A library's message may quote its input, so none is passed on, not even as an exception's cause.
"""

import base64
import hashlib
import warnings
from pathlib import Path
from typing import Any

from guestinit.errors import GuestinitError
from guestinit.inputs import text

_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_NEW_KEY = "Make one with `ssh-keygen -t ecdsa -N ''` and add its .pub file to the account."
_PUBLIC_MARKS = (b"PUBLIC KEY", b"ssh-rsa ", b"ecdsa-sha2-nistp", b"ssh-ed25519 ")


def sign(path: Path, holder: str, target: str, date: str) -> tuple[str, str]:
    """A GET's Authorization header, and the MD5 fingerprint by which CloudAPI finds the key.

    `holder` is /LOGIN or /LOGIN/users/USER. The target is signed too, so that an overheard
    signature serves for no other request.
    """
    try:
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
    except ImportError:
        raise GuestinitError(
            "signing needs the cryptography package. Install python3-cryptography, "
            "or run `pip install 'guestinit[cloudapi]'`."
        ) from None

    key = _parse(_read(path), path)
    scheme: tuple[Any, ...]
    if isinstance(key, rsa.RSAPrivateKey):
        algorithm, scheme = "rsa-sha256", (padding.PKCS1v15(), hashes.SHA256())
    elif isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        # SHA-256 on every curve: CloudAPI lists ecdsa-sha384, but its header parser refuses it.
        algorithm, scheme = "ecdsa-sha256", (ec.ECDSA(hashes.SHA256()),)
    else:
        raise _unsupported(path)
    line = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    md5 = hashlib.md5(base64.b64decode(line.split()[1]), usedforsecurity=False)
    signature = key.sign(f"(request-target): get {target}\ndate: {date}".encode(), *scheme)
    return (
        f'Signature keyId="{holder}/keys/{md5.digest().hex(":")}",algorithm="{algorithm}",'
        f'headers="(request-target) date",signature="{base64.b64encode(signature).decode()}"'
    ), md5.digest().hex(":")


def _read(path: Path) -> bytes:
    """The file's text without what editors and pasting add to it."""
    try:
        lines = [] if path.is_fifo() else text.read(path).splitlines()
        return "".join(f"{line.strip()}\n" for line in lines).encode()
    except (OSError, text.InputError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise GuestinitError(f"cannot read the key {path}: {cause}") from None


def _parse(content: bytes, path: Path) -> Any:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # DSA's deprecation, which we refuse anyway
            if b"BEGIN OPENSSH PRIVATE KEY" in content:
                return serialization.load_ssh_private_key(content, None)
            return serialization.load_pem_private_key(content, None)
    except UnsupportedAlgorithm:
        failure = _unsupported(path)
    except (TypeError, ValueError) as error:
        # Which of the two means "needs a password" depends on the library's version.
        if isinstance(error, TypeError) or "password-protected" in str(error):
            failure = GuestinitError(
                f"the key {path} has a passphrase, which a service cannot type. "
                f"Remove it with `ssh-keygen -p -N '' -f {path}`."
            )
        elif b"PRIVATE KEY" not in content and any(mark in content for mark in _PUBLIC_MARKS):
            failure = GuestinitError(f"{path} is a public key. Give the private one, without .pub.")
        else:
            failure = GuestinitError(
                f"{path} is not a private key in OpenSSH, PEM or PKCS #8 format. {_NEW_KEY}"
            )
    raise failure


def _unsupported(path: Path) -> GuestinitError:
    return GuestinitError(
        f"the key {path} is of an unsupported type: it must be RSA, "
        f"or ECDSA on P-256, P-384 or P-521. {_NEW_KEY}"
    )
