"""Installed outside the checkout, from a wheel or from a git URL, it runs."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from guestinit import __version__

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.downloads


def run(*argv, cwd):
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run("git", "clone", "--quiet", CHECKOUT, "source", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source", cwd=folder)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        tops = {name.split("/")[0] for name in archive.namelist()}
    assert tops == {"guestinit", f"guestinit-{__version__}.dist-info"}
    return built


def git_url(_):
    return f"git+file://{CHECKOUT}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs(tmp_path, source):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    run(*pip, "install", "--quiet", "--no-compile", source(tmp_path), cwd=tmp_path)

    assert __version__ in run("venv/bin/guestinit", "--version", cwd=tmp_path)
    assert json.loads(run("venv/bin/guestinit", "plan", "--json", cwd=tmp_path))["actions"] == []
