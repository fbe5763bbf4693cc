"""leveretctl's verbs for shovels."""

import json

import pytest

from tests.cli.commands import LEVERETCTL, run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def test_a_shovel_is_shown_restarted_and_deleted(broker):
    def control(*words):
        return run(*LEVERETCTL, "--data-dir", str(broker.data_dir), *words)

    def shovels():
        return json.loads(control("shovel_status", "--formatter", "json").stdout)

    value = {"src-uri": "amqp://", "src-exchange": "amq.match", "dest-uri": "amqp://"}
    value["dest-exchange"] = "amq.fanout"
    assert control("set_parameter", "shovel", "s", json.dumps(value)).returncode == 0
    assert control("restart_shovel", "s").returncode == 0
    wait_until(lambda: [(item["name"], item["state"]) for item in shovels()] == [("s", "running")])
    assert [control("delete_shovel", "s").returncode for _ in range(2)] == [0, 69]
    assert shovels() == []
