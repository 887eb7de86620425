import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from guestinit.plan import Decision
from guestinit.plan.causes import why
from guestinit.status import metrics
from guestinit.status.documents import volume_status

TOP = Path(__file__).parents[2]
RULES = TOP / "packaging" / "alerts.yml"
REPORT = {
    "brand": "kvm",
    "health": "degraded",
    "volumes": [
        volume_status(Decision("data", "/data", "mounted"), moves=2, stall_seconds=1234567.25),
        volume_status(Decision("logs", "/logs", "unreachable")),
    ],
    "addresses": [{"address": 'x"} 1\nevil{a="\\', "state": "invalid"}] * 2,
    "metadata": {"age": 12.5, "budget": 17, "error": None},
    "sources": {"dns": {"fetches": 9, "errors": 3, "error": "timed out"}},
    "problems": [],
    "servers": {},
}
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*args, **options):
    result = subprocess.run(["promtool", *args], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_status_document_becomes_samples():
    assert {
        "guestinit_healthy 0",
        'guestinit_volume_state{volume="logs",state="unreachable"} 1',
        'guestinit_volume_state{volume="logs",state="mounted"} 0',
        'guestinit_volume_moves_total{volume="data"} 2',
        'guestinit_volume_stall_seconds_total{volume="data"} 1234567.25',
        "guestinit_metadata_budget_fetches 17",
        'guestinit_source_errors_total{source="dns"} 3',
        'guestinit_source_up{source="dns"} 0',
    } <= set(metrics.render(REPORT).splitlines())


def test_metadata_can_add_no_label_line_or_duplicate():
    lines = metrics.render(REPORT).splitlines()
    assert r'guestinit_address_state{address="x\"} 1\\nevil{a=\"\\",state="invalid"} 1' in lines
    assert len(set(lines)) == len(lines)


def test_an_unknown_age_is_left_out():
    text = metrics.render({**REPORT, "metadata": {"age": None, "budget": None}})
    assert "\nguestinit_metadata_" not in text


def test_the_docs_list_every_metric_and_the_rules_use_no_other():
    def names(text):
        return set(re.findall(r"guestinit_\w+", text))

    written = names(metrics.render(REPORT))
    assert names((TOP / "docs" / "monitoring.md").read_text()) == written
    assert names(RULES.read_text()) <= written


@needs_promtool
def test_promtool_accepts_metrics_and_rules():
    promtool("check", "metrics", input=metrics.render(REPORT))
    promtool("check", "rules", RULES)


@needs_promtool
def test_an_outage_that_passes_through_several_states_alerts_and_a_quick_move_does_not(tmp_path):
    states = {
        ("slow", "unreachable"): "0 1 1 0 1",
        ("slow", "moving"): "0 0 0 1 0",
        ("quick", "moving"): "0 0 0 1 0",
    }
    series = {
        f'guestinit_volume_state{{volume="{name}",state="{state}"}}': line
        for (name, state), line in states.items()
    }
    assert_alerts_for("slow", series, "4m", tmp_path)


@needs_promtool
def test_a_mount_that_stays_unprotected_alerts(tmp_path):
    udp = Decision("udp", "/udp", "mounted", unprotected=why("quote", text="it uses UDP"))
    text = metrics.render({**REPORT, "volumes": [REPORT["volumes"][0], volume_status(udp)]})
    samples = (line.split() for line in text.splitlines() if line.startswith("guestinit_volume_"))
    assert_alerts_for("udp", {name: f"{value}x20" for name, value in samples}, "20m", tmp_path)


def assert_alerts_for(volume, series, after, tmp_path):
    """One alert is firing by then, and for no other volume. The series have a value a minute."""
    scenario = {
        "interval": "1m",
        "input_series": [{"series": name, "values": line} for name, line in series.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (volume) (ALERTS{alertstate="firing"})',
                "eval_time": after,
                "exp_samples": [{"labels": f'{{volume="{volume}"}}', "value": 1}],
            }
        ],
    }
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [scenario]})
    )
    promtool("test", "rules", tmp_path / "test.yml")
