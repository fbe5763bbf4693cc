"""Evaluates alert rules and queries over a real broker's scrapes, with Prometheus's promtool."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import DEADLINE_S

MONITORING = Path(__file__).parents[2] / "packaging" / "monitoring"
RULES = MONITORING / "alerts.yml"
TARGET = {"job": "brokers", "instance": "broker:15692"}

_MINUTES_PER_SCRAPE = 20  # Longer than any rule waits.


def promtool(*arguments):
    if shutil.which("promtool") is None:
        pytest.skip("needs promtool, from the package prometheus")
    command = ["promtool", *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_S, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def assert_alerts(scrapes, alerts):
    """Check that exactly these alerts fire, at any time, if Prometheus gets these scrapes in turn.

    A scrape is its text, or None for one that failed.
    """
    fired = 'group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1d]))'
    samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
    _evaluate(scrapes, {fired: samples}, RULES.read_text())


def assert_fires(scrape, alert, **labels):
    """Check that an alert with these labels fires if that scrape lasts. Others may fire too."""
    selector = _selector("ALERTS", {"alertname": alert, "alertstate": "firing", **labels})
    _evaluate([scrape], {f"group({selector})": [{"labels": "{}", "value": 1}]}, RULES.read_text())


def assert_have_data(scrapes, queries):
    present = [{"labels": "{}", "value": 1}]
    _evaluate(scrapes, {f"group({query})": present for query in queries}, " ".join(queries))


def _evaluate(scrapes, expected, names):
    """Compare the result of each query after the last scrape. Load only the metrics in `names`."""
    samples = [_samples(scrape, names) for scrape in scrapes]
    series = [
        {"series": key, "values": " ".join(_held(each.get(key)) for each in samples)}
        for key in sorted(set().union(*samples))
    ]
    end = f"{len(scrapes) * _MINUTES_PER_SCRAPE - 1}m"
    checks = [
        {"expr": query, "eval_time": end, "exp_samples": result}
        for query, result in expected.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(RULES)], "tests": [test]}, file)  # JSON is YAML too.
        file.flush()
        promtool("test", "rules", file.name)


def _samples(scrape, names):
    return {_selector("up", TARGET): int(scrape is not None)} | {
        _selector(sample.name, sample.labels | TARGET): sample.value
        for family in text_string_to_metric_families(scrape or "")
        for sample in family.samples
        if sample.name in names
    }


def _selector(name, labels):
    return name + "{" + ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items()) + "}"


def _held(value):
    if value is None:
        return f"stale _x{_MINUTES_PER_SCRAPE - 1}"
    return f"{value:f}+0x{_MINUTES_PER_SCRAPE - 1}"
