"""Helpers that request a dry run, confirm it, and read its answer."""

HOUR_MS = 3_600_000
DELAYING = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}}


def dry_run(api, method, path, body=None):
    answer = api.send(method, f"dry-run/{path}", body)
    assert answer.status == 200, answer.body
    return answer.json


def confirm(api, shown, method, path, body=None):
    return api.send(method, f"{path}{'&' if '?' in path else '?'}at_most={shown['at_most']}", body)


def totals(impact):
    return {name: count for name, count in impact["totals"].items() if count}


def notes(found):
    return [(note["code"], *note["parameters"].values()) for note in found]


def removed(impact):
    return sorted((item["kind"], item["name"]) for item in impact["removed"])


def fill(api, vhost, queue, count, headers=None, **body):
    if body or api.status("GET", f"queues/{vhost}/{queue}") == 404:
        api.put(f"queues/{vhost}/{queue}", **{"durable": True} | body)
    for number in range(count):
        assert api.publish(vhost, queue, f"{number:10}", delivery_mode=2, headers=headers)


def length(api, vhost, queue):
    return api.get(f"queues/{vhost}/{queue}")["messages"]
