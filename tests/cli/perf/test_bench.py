"""`make bench` runs and draws. A second Leveret stands in for RabbitMQ."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks.speed import servers, tables
from benchmarks.speed.__main__ import DOCS, main, merged
from benchmarks.speed.workloads import AMQP10, GROUPS, Perf
from leveret.cli.perf.command import perf
from leveret.client.perf.workload import Workload

pytestmark = pytest.mark.leveret_only


def test_the_benchmark_measures_two_brokers_and_writes_the_page(broker_url, tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copy(DOCS / "performance.md", tmp_path)
    options = ["--rabbitmq", broker_url, "--docs", str(tmp_path), "--seconds", "0.1", "--update"]
    assert main(["tls", "declare", *options]) == 0
    rows = json.loads((tmp_path / "performance.json").read_text())["workloads"]
    assert "rabbitmq" not in rows["tls"]
    better = tables.times(rows["declare"]["leveret"]["rate"] / rows["declare"]["rabbitmq"]["rate"])
    page = (tmp_path / "performance.md").read_text()
    assert re.search(rf"\| `declare` \|.*{better}", page)
    assert "| `transient` |" not in page
    assert {"declare", better} <= set(
        ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()
    )


def test_a_loss_is_shown_as_a_loss():
    def row(ours, theirs, figure):
        figures = {"rate": 1, "broker_cpu_us": 1, "tool_cpu_share": 0.5}
        sides = {"leveret": figures | {figure: ours}, "rabbitmq": figures | {figure: theirs}}
        return {"rounds": 1} | sides

    rows = {"large": row(900, 1000, "rate"), "latency": row(100, 300, "p99_us")}
    blocks = tables.blocks({"setting": {}, "workloads": rows})
    assert blocks["losses"] == "Of 2 workloads compared, RabbitMQ won `large`."
    assert f"| 900 | 1,000 | **{tables.times(0.9)}, slower** |" in blocks["standard"]
    assert f"| {tables.times(3)} |" in blocks["standard"]


def test_only_a_whole_table_may_be_of_another_version_and_it_says_so(tmp_path):
    record = tmp_path / "performance.json"
    record.write_text(json.dumps({"setting": {"RabbitMQ": "RabbitMQ 3"}, "workloads": {}}))

    def merge(workloads):
        figures = {"rate": 1, "broker_cpu_us": 1, "tool_cpu_share": 0.5}
        rows = {each.name: {"rounds": 1, "leveret": figures} for each in workloads}
        return merged({"setting": {"RabbitMQ": "RabbitMQ 4"}, "workloads": rows}, record)

    assert tables.blocks(merge(AMQP10.workloads))["amqp10"].endswith("measured with RabbitMQ 4.")
    with pytest.raises(SystemExit, match="Run all workloads"):
        merge(AMQP10.workloads[:1])


def test_the_page_has_the_recorded_figures():
    page = (DOCS / "performance.md").read_text()
    assert tables.fill_in(page, json.loads((DOCS / "performance.json").read_text())) == page
    assert all(f"<!-- {group.name} -->" in page for group in GROUPS)


def test_every_workload_is_one_that_the_tool_takes():
    workloads = [workload for group in GROUPS for workload in group.workloads]
    assert len({workload.name for workload in workloads}) == len(workloads)
    for workload in workloads:
        if isinstance(workload, Perf):
            given = perf.make_context("perf", workload.options.split()).params
            given |= {name: dict(given[name]) for name in ("headers", "queue_arguments")}
            fields = Workload.__dataclass_fields__.keys() - {"duration"}
            Workload(**{name: given[name] for name in fields})


def test_a_missing_rabbitmq_is_explained(monkeypatch):
    monkeypatch.setattr(servers, "find_rabbitmq", lambda: None)
    with pytest.raises(SystemExit, match="RabbitMQ is not installed"):
        main(["transient"])
