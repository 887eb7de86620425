"""Runs guestinit, and prints `TIME VOLUME STAGE` to /run/lab/stages as each stage begins."""

import time

from guestinit.agent import loop
from guestinit.cli import main

plan, stages = loop.plan, {}


def traced(wanted, observed):
    made, now = plan(wanted, observed), time.monotonic()
    with_candidates = {question.name for question in made.questions if not question.is_current}
    for decision in made.decisions:
        stage = "asking" if decision.trouble else "well"
        stage = "verifying" if decision.name in with_candidates else stage
        stage = "moving" if decision.action else stage
        if stages.get(decision.name) != stage:
            stages[decision.name] = stage
            log.write(f"{now} {decision.name} {stage}\n")
    return made


with open("/run/lab/stages", "w", buffering=1) as log:
    loop.plan = traced
    main()
