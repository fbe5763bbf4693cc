"""Reads a broker's metrics port, and picks samples from a scrape."""

import re
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import DEADLINE_S


def metrics_url(broker):
    return re.findall(r"Metrics and probes are on (\S+)/metrics", broker.log())[-1]


def get(broker, path="/metrics", **request):
    """Return the status and the text of an answer on the metrics port."""
    try:
        with urlopen(Request(metrics_url(broker) + path, **request), timeout=DEADLINE_S) as answer:
            return answer.status, answer.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def totals(broker):
    status, text = get(broker)
    assert status == 200, text
    return text


def per_object(api):
    return api.send("GET", "/metrics/per-object").body.decode()


def values(scrape, name, **labels):
    """Return the values of a metric's series that have these labels."""
    wanted = "".join(line for line in scrape.splitlines(True) if line.startswith(name))
    return [
        sample.value
        for family in text_string_to_metric_families(wanted)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
