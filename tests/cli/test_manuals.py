import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from guestinit.cli import COMMANDS

GENERATOR = Path(__file__).parents[2] / "packaging" / "manuals.py"


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    subprocess.run([sys.executable, GENERATOR, folder], check=True)
    return folder


def output_of(*argv, **environment):
    if not shutil.which(argv[0]):
        pytest.skip(f"needs {argv[0]}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **environment}
    done = subprocess.run(argv, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_command_has_a_page(share):
    pages = {page.stem for page in (share / "man/man1").iterdir()}
    assert {"guestinit", "guestinit-address-attach", *(f"guestinit-{c}" for c in COMMANDS)} <= pages


def test_a_page_renders_with_its_options_and_examples(share):
    page = output_of("man", "--warnings", "-l", share / "man/man1/guestinit-remount.1", LC_ALL="C")
    lines = [line.strip() for line in page.splitlines()]
    assert {"guestinit remount data", "guestinit remount data --force", "-y, --yes"} <= set(lines)


def test_bash_completes_commands_and_volume_names(share, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        Path(os.environ["GUESTINIT_CONFIG"]).read_text() + '[[volume]]\nname = "data"'
    )
    script = f"""source {share}/bash-completion/completions/guestinit
        COMP_WORDS=(guestinit sta) COMP_CWORD=1; _guestinit_completion guestinit
        COMP_WORDS=(guestinit pin d) COMP_CWORD=2; _guestinit_completion guestinit
        echo "${{COMPREPLY[@]}}"
    """
    assert output_of("bash", "-c", script, GUESTINIT_CONFIG=str(config)) == "status data\n"


def test_fish_completes_commands(share, tmp_path):
    script = f"source {share}/fish/vendor_completions.d/guestinit.fish; complete -C 'guestinit sta'"
    assert output_of("fish", "-N", "-c", script, HOME=str(tmp_path)).startswith("status\t")


def test_zsh_loads_its_completion(share):
    script = f"fpath+=({share}/zsh/vendor-completions); autoload compinit; compinit -uD"
    assert output_of("zsh", "-fc", f"{script}; print $_comps[guestinit]") == "_guestinit\n"
