"""Reads a broker's conditions from each place in which it reports them."""

import re
import time

from tests.management.client import Api
from tests.support.promtool import assert_fires
from tests.support.waiting import wait_until

_ALERTS = {"error": "LeveretOutage", "warning": "LeveretDegraded"}
_CHECKS = (
    "alarms", "local-alarms", "virtual-hosts", "is-in-service", "ready-to-serve-clients",
    "below-node-connection-limit", "metadata-store/initialized", "reached-target-cluster-size",
    "quorum-queues-without-elected-leaders/all-vhosts",
)  # fmt: skip


def eventually(condition):
    return wait_until(condition, pause=lambda _: time.sleep(0.2))


def conditions(broker, query="?scope=node"):
    return {each["name"]: each for each in Api(broker.http_url).get(f"health/conditions{query}")}


def queues_of(condition):
    return sorted(queue["name"] for queue in condition["queues"]) if condition else []


def failing_checks(broker):
    """Return which of RabbitMQ's checks fail."""
    api = Api.of(broker)
    statuses = {check: api.status("GET", f"health/checks/{check}") for check in _CHECKS}
    assert set(statuses.values()) <= {200, 503}
    return {check for check, status in statuses.items() if status == 503}


def metrics(broker):
    return Api(broker.http_url).send("GET", "/metrics?scope=node").body.decode()


def gauge(broker, series):
    """Return the value of the series that starts with this text, or None if it is absent."""
    found = re.search(rf"^{re.escape(series)}\S* (\d+)$", metrics(broker), re.MULTILINE)
    return found and int(found[1])


def condition_gauge(broker, name):
    return gauge(broker, f'leveret_condition{{condition="{name}"')


def expect(broker, name):
    """Wait for a condition, require it in the check, metric, alert and log, and return it."""
    condition = eventually(lambda: conditions(broker).get(name))
    check = Api.of(broker).send("GET", "health/checks/conditions")
    assert check.status == 503
    assert f"{name}: " in check.json["reason"]
    assert condition_gauge(broker, name) == 1
    assert_fires(metrics(broker), _ALERTS[condition["severity"]], condition=name)
    assert re.search(f"{name}: .*{re.escape(condition['remedy'])}$", broker.log(), re.MULTILINE)
    return condition


def expect_end(broker, *names):
    """Wait until these conditions have ended, each with one line for each of its starts."""
    for name in names:
        start, end = f" {name}: ", f" {name} has ended"
        eventually(lambda: 0 < broker.log().count(start) == broker.log().count(end))  # noqa: B023
        assert condition_gauge(broker, name) == 0
