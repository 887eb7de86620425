"""HTTP signatures as CloudAPI checks them, from a private key that ssh-keygen wrote.

A library's message may quote its input, so none is passed on, not even as an exception's cause.
"""

import base64
import hashlib
import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

from guestinit.errors import GuestinitError

_MAX_BYTES = 65536
_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_NEW_KEY = "Make one with `ssh-keygen -t ecdsa -N ''` and add its .pub file to the account."
_PUBLIC_MARKS = (b"PUBLIC KEY", b"ssh-rsa ", b"ecdsa-sha2-nistp", b"ssh-ed25519 ")


class SigningError(GuestinitError):
    """The key cannot be used."""


@dataclass(frozen=True)
class Signer:
    algorithm: str
    fingerprint: str  # MD5, by which CloudAPI finds the public key
    sign: Callable[[bytes], bytes] = field(repr=False)

    def authorization(self, holder: str, method: str, target: str, date: str) -> str:
        """The header for a key of `holder`, which is /LOGIN or /LOGIN/users/USER.

        Signing the target too keeps an overheard signature from serving for any other request.
        """
        text = f"(request-target): {method.lower()} {target}\ndate: {date}"
        signature = base64.b64encode(self.sign(text.encode())).decode()
        return (
            f'Signature keyId="{holder}/keys/{self.fingerprint}",algorithm="{self.algorithm}",'
            f'headers="(request-target) date",signature="{signature}"'
        )


def load_signer(path: Path) -> Signer:
    try:
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
    except ImportError:
        raise SigningError(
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
    return Signer(algorithm, md5.digest().hex(":"), lambda text: key.sign(text, *scheme))


def _read(path: Path) -> bytes:
    """The file's text without what editors and pasting add to it."""
    try:
        # O_NONBLOCK, because a FIFO would wait for a writer for ever.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            content = file.read(_MAX_BYTES) or b""
    except OSError as error:
        raise SigningError(f"cannot read the key {path}: {error.strerror}") from None
    text = content.decode(json.detect_encoding(content), errors="ignore")
    return "".join(f"{line.strip()}\n" for line in text.splitlines()).encode()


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
            failure = SigningError(
                f"the key {path} has a passphrase, which a service cannot type. "
                f"Remove it with `ssh-keygen -p -N '' -f {path}`."
            )
        elif b"PRIVATE KEY" not in content and any(mark in content for mark in _PUBLIC_MARKS):
            failure = SigningError(f"{path} is a public key. Give the private one, without .pub.")
        else:
            failure = SigningError(
                f"{path} is not a private key in OpenSSH, PEM or PKCS #8 format. {_NEW_KEY}"
            )
    raise failure


def _unsupported(path: Path) -> SigningError:
    return SigningError(
        f"the key {path} is of an unsupported type: it must be RSA, "
        f"or ECDSA on P-256, P-384 or P-521. {_NEW_KEY}"
    )
