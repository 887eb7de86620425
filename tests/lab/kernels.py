"""`make test-kernels`: the tests marked `core`, on each kernel and against each server."""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

SUITES = ["bullseye", "bookworm", "trixie", "trixie-backports"]
SERVERS = ["default", "ganesha"]
RESULTS = Path("build/kernels")


def run(suite, server, more):
    """Returns pytest's exit code, and a row of the table."""
    report = RESULTS / f"{suite}-{server}.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-m", "core", "-v", "--instafail", *more]
    command += ["-k", "not delegation"] if server == "ganesha" else []  # it hands out none
    chosen = {"GUESTINIT_LAB_SUITE": suite, "GUESTINIT_LAB_SERVER": server}
    # Set-up fetches packages, which the tests may not.
    subprocess.run(
        [sys.executable, "-m", "tests.lab", "image"], env=os.environ | chosen, check=True
    )
    code = subprocess.run([*command, f"--junitxml={report}"], env=os.environ | chosen).returncode
    results = ElementTree.parse(report)
    cases = [*results.iter("testcase")]
    passed = sum(not {"failure", "error", "skipped"} & {e.tag for e in case} for case in cases)
    kernel = next((found.get("value") for found in results.iter("property")), "did not boot")
    excused = Counter(e.get("type").removeprefix("pytest.") for e in results.iter("skipped"))
    score = ", ".join([f"{passed} of {len(cases)}", *(f"{n} {why}" for why, n in excused.items())])
    return code, f"| {suite} | {kernel} | {server} | {score} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", default=SUITES)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    options, more = parser.parse_known_args()
    codes, rows = zip(*(run(a, b, more) for a in options.suites for b in options.servers))
    print("| Suite | Kernel | Server | Passed |", "| --- | --- | --- | --- |", *rows, sep="\n")
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())
