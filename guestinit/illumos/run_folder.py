"""Takes over the folder that the first release kept in a native zone's /run, which is on disk."""

import shutil
from contextlib import suppress
from pathlib import Path

_LOCKS = ("lock", "sock")


def migrate(root: Path, run_dir: Path) -> None:
    """Leaves a link, by which an older daemon that is still running finds the one lock."""
    old = root / "run/guestinit"
    with suppress(OSError):  # not root, or another copy is doing the same
        if run_dir != root / "var/run/guestinit" or old.resolve() == run_dir.resolve():
            return
        files = list(old.iterdir())
        run_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
        for file in files:
            if file.name.endswith(_LOCKS) or (run_dir / file.name).exists():
                file.unlink()
            else:
                shutil.move(file, run_dir)
        old.rmdir()
        old.symlink_to(run_dir)
