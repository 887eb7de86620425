"""Runs an sdist's host tests on Python 3.9 and the newest, with the lowest and highest libraries.

Usage: python packaging/matrix.py [--oldest] SDIST FOLDER [PYTEST_ARGUMENT...]

--oldest runs only 3.9 with the lowest, and omits the endurance tests.
FOLDER keeps the environments. PYTHONS, a list of interpreters, replaces the search for them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tomli

TEST_TOOLS = ["click-man", "hypothesis", "jsonschema", "pytest-timeout", "pytest-xdist", "tomli"]


def interpreters(folder: Path) -> dict[int, Path]:
    """Each Python 3 that runs, on PATH or under pyenv, by its minor version."""
    folders = [*map(Path, os.get_exec_path()), folder / "python3.9/bin"]
    folders += Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/*/bin")
    paths = [Path(shutil.which(name) or name) for name in os.environ.get("PYTHONS", "").split()]
    everywhere = (path for each in folders for path in each.glob("python3.*"))
    found = {}
    for path in paths or [path for path in everywhere if re.fullmatch(r"python3\.\d+", path.name)]:
        answer = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if match := re.match(r"Python 3\.(\d+)", answer):
            found.setdefault(int(match[1]), path)
    if 9 not in found:
        if not shutil.which("micromamba"):
            sys.exit("There is no Python 3.9. Install one or micromamba, or set PYTHONS.")
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder / "python3.9"]
        subprocess.run([*create, "python=3.9"], check=True)
        found[9] = folder / "python3.9/bin/python3.9"
    return found


def requirements(source: Path, level: str) -> list[str]:
    project = tomli.loads((source / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["cloudapi"]
    return [line.replace(">=", "==", 1) for line in listed] if level == "lowest" else listed


def passes(python: Path, level: str, source: Path, venv: Path, arguments: list[str]) -> bool:
    if not (venv / "bin/pip").exists():
        subprocess.run([python, "-m", "venv", venv], check=True)
    wanted = [*requirements(source, level), *TEST_TOOLS, "--editable", source]
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--upgrade", *wanted], check=True)
    # tests/install needs a git checkout.
    pytest = [venv / "bin/pytest", "-q", "-m", "not lab", "--ignore=tests/install", "-n", "4"]
    subprocess.run([venv / "bin/python", "-m", "compileall", "-q", source / "guestinit"])
    return subprocess.run([*pytest, *arguments], cwd=source).returncode == 0


def main(only_oldest: bool, sdist: Path, folder: Path, arguments: list[str]) -> int:
    source = folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir(parents=True)
    subprocess.run(["tar", "-xf", sdist, "-C", source, "--strip-components=1"], check=True)
    found = interpreters(folder)
    newest = max(found)
    results = {}
    arguments = ["-m", "not lab and not endurance", *arguments] if only_oldest else arguments
    others = [] if only_oldest else [(newest, "highest"), (9, "highest"), (newest, "lowest")]
    for minor, level in [(9, "lowest"), *others]:
        name = f"3.{minor}-{level}"
        print(f"== Python {name}", flush=True)
        results[name] = passes(found[minor], level, source, folder / name, arguments)
    for name, passed in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'}")
    return not all(results.values())


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--oldest"]
    if len(words) < 2:
        sys.exit(__doc__)
    sys.exit(main("--oldest" in sys.argv, Path(words[0]), Path(words[1]).resolve(), words[2:]))
