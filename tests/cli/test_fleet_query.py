"""The query of docs/migration.md, run by promtool over what a fleet's guests write."""

import json
import random
import re
from collections import defaultdict
from types import SimpleNamespace

from guestinit.model import Mount, MountTable, Volume
from guestinit.plan import Decision
from guestinit.plan.data import Pending
from guestinit.sources.gather import MetadataReport
from guestinit.status import documents, metrics
from tests.cli.test_metrics import RULES, TOP, needs_promtool, promtool

OLD, NEW = "192.0.2.10", "192.0.2.11"
(QUERY,) = re.findall(r"```promql\n(.*?)```", (TOP / "docs/migration.md").read_text(), re.DOTALL)
SCRAPES, MOVED_AT, FAILS_AT = 40, 10, 20  # 30 s apart
NAMED = {
    "stuck": "not left",
    "with another's mount": "not left",
    "daemon stopped": "silent",
    "daemon stopped, clock ahead": "silent",
    "scrape fails": "silent",
    "no longer a target": "silent",
    "never reported": "silent",
    "earlier release": "silent",
}


def written(fate, scrape, patch):
    """The guest's metrics file at this scrape."""
    if fate.startswith("daemon stopped"):
        scrape = min(scrape, FAILS_AT)
    skew = {"daemon stopped, clock ahead": 86400, "left, clock behind": -86400}.get(fate, 0)
    patch.setattr(metrics, "time", SimpleNamespace(time=lambda: 10**6 + skew + scrape * 30))
    is_stuck = fate == "stuck" and scrape >= MOVED_AT
    mounts = [Mount("/mnt/data", "/data", OLD if is_stuck or scrape < MOVED_AT else NEW, "0:50")]
    mounts += [Mount("/srv/theirs", "/theirs", OLD, "0:51")] * (fate == "with another's mount")
    volume = Volume("data", "data.test", "/data", "/mnt/data")
    decision = Decision("data", "/mnt/data", "mounted", volume=volume, mount=mounts[0])
    decision = decision._replace(pending=Pending(NEW) if is_stuck else None)
    entries = [documents.volume_status(decision, is_overdue=is_stuck)]
    status = documents.status("kvm", entries, [], [], MetadataReport(), MountTable(tuple(mounts)))
    lines = [line for line in metrics.render(status).splitlines() if not line.startswith("#")]
    return [line for line in lines if fate != "earlier release" or "_info" in line]


def scraped(guest, fate, patch):
    series = defaultdict(lambda: ["stale"] * SCRAPES)
    for scrape in range(FAILS_AT if fate == "no longer a target" else SCRAPES):
        is_up = fate != "scrape fails" or scrape < FAILS_AT
        lines = written(fate, scrape, patch) if is_up and fate != "never reported" else []
        for line in [*lines, f"up {is_up:d}"]:
            name, labels, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups("")
            series[f'{name}{{job="guests",instance="{guest}",{labels}}}'][scrape] = value
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


@needs_promtool
def test_it_names_exactly_the_guests_that_have_not_left_and_the_silent(tmp_path, monkeypatch):
    fates = [*NAMED] * 3 + ["left, clock behind"] * 6
    fates += ["left"] * (200 - len(fates))
    random.Random(1).shuffle(fates)
    fleet = {f"guest{number}": fate for number, fate in enumerate(fates)}

    def expect(expression, labels):
        samples = [{"labels": f"{{{each}}}", "value": 1} for each in labels]
        return {"expr": expression, "eval_time": f"{(SCRAPES - 1) * 30}s", "exp_samples": samples}

    def alerts(name, *chosen):
        firing = f'group by (instance) (ALERTS{{alertname="{name}",alertstate="firing"}})'
        return expect(firing, [f'instance="{g}"' for g, fate in fleet.items() if fate in chosen])

    named = [f'instance="{g}",why="{NAMED[fate]}"' for g, fate in fleet.items() if fate in NAMED]
    scenario = {
        "interval": "30s",
        "input_series": [row for each in fleet.items() for row in scraped(*each, monkeypatch)],
        "promql_expr_test": [
            expect(QUERY, named),
            alerts("GuestinitMoveOverdue", "stuck"),
            alerts("GuestinitNotRunning", "daemon stopped", "daemon stopped, clock ahead"),
        ],
    }
    rules = {"rule_files": [str(RULES)], "tests": [scenario]}
    (tmp_path / "test.yml").write_text(json.dumps(rules))
    promtool("test", "rules", tmp_path / "test.yml")
