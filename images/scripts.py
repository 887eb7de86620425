"""Writes a user-script, a cloud-config and a prepare script that install the bundle from a URL.

Usage: python images/scripts.py FOLDER URL SHA256
"""

import re
import shlex
import sys
import textwrap
from pathlib import Path

PARTS = Path(__file__).with_name("scripts")


def scripts(url: str, sha256: str) -> dict[str, str]:
    settings = f"#!/bin/sh\nset -eu\nURL={shlex.quote(url)}\nSHA256={sha256}\n\n"
    start = settings + (PARTS / "fetch.sh").read_text() + "\n"
    user_script = start + "install_bundle\n"
    # In a subshell, so that its settings do not reach the owner's other commands.
    command = textwrap.indent(f"(\n{user_script})\n", "    ")
    return {
        "user-script": user_script,
        "cloud-config.yaml": f"#cloud-config\nruncmd:\n  - |\n{command}",
        "prepare-image": start + (PARTS / "prepare.sh").read_text(),
    }


def main(folder: str, url: str, sha256: str) -> None:
    url, sha256 = url.strip(), sha256.strip().lower()
    if not re.fullmatch(r"(?i:https?|file)://[!-~]+", url):
        sys.exit(f"URL must say where guests can fetch the bundle (http, https or file): {url!r}")
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        sys.exit(f"SHA256 must be 64 hexadecimal digits: {sha256!r}")
    for name, text in scripts(url, sha256).items():
        path = Path(folder, name)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
        print(path)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
