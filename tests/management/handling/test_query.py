"""A query parameter that would mislead if it were ignored is refused, and others are accepted."""

import re

import pytest

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    ("target", "name", "likely"),
    [
        ("queues?nmae=x", "nmae", "name"),
        ("queues?Name=x", "Name", "name"),
        ("queues?page=1&pageSize=5", "pageSize", "page_size"),
        ("queues?name=^x&use-regex=true", "use-regex", "use_regex"),
        ("queues?filter=x", "filter", "search"),
        ("queues?limit=5", "limit", "page_size"),
        ("queues?durable=true", "durable", ""),
        ("queues?messages_gt=5", "messages_gt", ""),
        ("queues?arguments.x-queue-type=quorum", "arguments.x-queue-type", ""),
        ("connections?vhost=x", "vhost", ""),
        ("exchanges?needs_attention=true", "needs_attention", ""),
        ("overview?scop=node", "scop", "scope"),
        ("audit?page=2", "page", ""),
        ("audit?name=^x&use_regex=true", "use_regex", ""),
        ("shovels?state=running", "state", ""),
        ("/metrics/detailed?familly=x", "familly", "family"),
    ],
)
def test_a_filter_that_does_not_exist_is_refused(api, target, name, likely):
    answer = api.send("GET", target)
    assert (answer.status, answer.json["parameters"]) == (400, {"name": name, "likely": likely})
    advice = f"did you mean '{likely}'?" if likely else "this route takes "
    assert answer.json["reason"].startswith(f"unknown query parameter '{name}'; {advice}")


@pytest.mark.parametrize(
    "target",
    [
        "queues?page=1&page_size=100&name=&use_regex=false&pagination=true",
        "queues?columns=name&sort=name&sort_reverse=true&disable_stats=true&enable_queue_totals=true",
        "overview?lengths_age=60&lengths_incr=5&msg_rates_age=60&msg_rates_incr=5&columns=node",
        "nodes?memory=true&binary=true",
        "definitions?download=x.json&auth=Z3Vlc3Q6Z3Vlc3Q%3D",
        "health/checks/local-alarms?timeout=5000",
        "queues?_=1700000000&t=1&timestamp=2&cacheBuster=3&no-cache=1&0.1234",
        "queues?foo=bar&utm_campaign=x",
        "/metrics/detailed?family=queue_coarse_metrics&vhost=%2F&queue=.*",
    ],
)
def test_what_tools_send_is_accepted(api, target):
    assert api.status("GET", target) == 200


def test_a_misspelt_guard_deletes_nothing(api, vhost):
    queue = f"queues/{vhost}/orders"
    api.put(queue, durable=True)
    api.publish(vhost, "orders")
    for target, advice in {
        "?if_empty=true": "did you mean 'if-empty'?",
        "?ifUnused=true": "did you mean 'if-unused'?",
        "?if-empty=yes": "if-empty must be true or false",
        "?if-empty": "if-empty must be true or false",
        "?if-empty=True": "not empty",
        "?dry_run=true": "start the path with /api/dry-run/",
        "/contents?count=1": "this route takes at_most",
        "/contents?name=x": "this route takes at_most",
    }.items():
        status, reason = api.send("DELETE", queue + target).refusal
        assert (status, advice in reason) == (400, True), reason
    assert api.get(queue)["messages"] == 1
    assert api.status("DELETE", f"{queue}?if-empty=false&if-unused=true&_=17") == 204


def test_every_route_refuses_a_filter_that_it_lacks(api, vhost):
    for path, methods in api.description.document["paths"].items():
        target = re.sub(r"\{\w+\}", "1", path.replace("{vhost}", vhost))
        for method in methods:
            answer = api.send(method.upper(), f"{target}?where=x")
            assert (answer.status, answer.json["code"]) == (400, "unknown_parameter"), path
