"""The same moves by another commit's guestinit and by the checkout's, in turns in one run."""

import io
import random
import subprocess
import tarfile
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from tests.bench import report
from tests.bench.rig import Rig
from tests.lab import payload
from tests.lab.plugin import Keeper
from tests.lab.waiting import say

OURS = "checkout"
PATHS = ("guestinit", "tests/lab/inside/traced.py")  # the second reaches into the first
PLACE = "/var/lib/lab/against"


def pack(commit, image):
    """A tar of that commit's code, compiled as the checkout's is."""
    command = ["git", "-C", payload.CHECKOUT, "archive", commit, *PATHS]
    source, packed = subprocess.run(command, check=True, stdout=subprocess.PIPE), io.BytesIO()
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-xC", tree], input=source.stdout, check=True)
        payload.compile_bytecode(image / "python", Path(tree))
        with tarfile.open(fileobj=packed, mode="w:gz", format=tarfile.GNU_FORMAT) as archive:
            archive.add(tree, ".", filter=payload.owned_by_root)
    return packed.getvalue()


def cover_the_checkout(lab, code):
    """Until the lab's next reset, which unmounts it."""
    if not lab.exists(PLACE):
        lab.write(f"{PLACE}/code.tar.gz", code)
        lab.run(f"cd {PLACE}; tar -xf code.tar.gz")
    lab.run("".join(f"mount --bind {PLACE}/{path} /opt/lab/{path}\n" for path in PATHS))


def measure(parts, commit, moves, seed):
    """Each part runs four times, as ABBA, so that a host which drifts favours neither side.

    After each part it yields all that it has so far, as {move: {side: pauses}}.
    """
    pauses = defaultdict(lambda: defaultdict(list))
    with closing(Keeper()) as keeper:
        keeper.prepare()
        code = pack(commit, keeper.image)
        for part in parts:
            began = time.monotonic()
            for turn, side in enumerate([commit, OURS, OURS, commit]):
                lab = keeper.clean_lab()
                if side != OURS:
                    cover_the_checkout(lab, code)
                try:
                    found = part(Rig(lab, random.Random(seed + turn // 2)), max(moves // 2, 2))
                except Exception:
                    print(*lab.evidence().values(), f"{part.__name__} failed: {side}", sep="\n")
                    raise
                for title, stalls in report.samples({part.__name__: found}).items():
                    pauses[title][side] += stalls
            say(f"compared {part.__name__} in {time.monotonic() - began:.0f} s")
            yield pauses


def show(pauses, commit):
    def row(title, sides):
        cells = [title, len(sides[OURS])]
        for summary in (median, max):
            theirs, ours = summary(sides[commit]), summary(sides[OURS])
            cells += [f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"]
        return cells

    heading = [cell for s in ("Median", "Worst") for cell in (f"{s}, {commit}", OURS, "Ratio")]
    report.table(["Pause", "Moves", *heading], [row(*item) for item in pauses.items()])
