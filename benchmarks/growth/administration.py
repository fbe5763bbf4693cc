"""Policies, users, virtual hosts, definitions and listings, through the HTTP API."""

import json

from benchmarks.load import queue_names

ALL_RIGHTS = {"configure": ".*", "write": ".*", "read": ".*"}
USER = {"password_hash": "", "tags": ""}


def _policy(number):
    return {"pattern": f"^q{number:05}", "definition": {"max-length": 1000}, "apply-to": "queues"}


def policies(rig, size):
    """Each policy matches ten queues."""
    numbers = range(size // 10)
    client, names = rig.connect(), queue_names(size)
    client.declare(names, durable=False)
    imported = [{"vhost": "/", "name": f"p{each}", **_policy(each)} for each in numbers]
    with rig.measure("import over existing queues"):
        rig.api("POST", "/api/definitions", {"policies": imported})
    with rig.measure("delete five, and put them back"):
        rig.requests(("DELETE", f"/api/policies/%2F/p{each}", None) for each in numbers[:5])
        rig.requests(("PUT", f"/api/policies/%2F/p{each}", _policy(each)) for each in numbers[:5])
    with rig.measure("declare queues beside them"):
        client.declare([f"{name}-2" for name in names], durable=False)


def tenants(rig, size):
    """Each has a virtual host, a user and a parameter of its own."""
    names = queue_names(size)
    topic = {"exchange": "amq.topic", "write": ".*", "read": ".*"}
    for what, path, body in (
        ("virtual hosts", "vhosts/{0}", {}),
        ("users", "users/{0}", USER),
        ("permissions", "permissions/{0}/{0}", ALL_RIGHTS),
        ("topic permissions", "topic-permissions/{0}/{0}", topic),
        ("one user's topic permissions", "topic-permissions/{0}/guest", topic),
        ("parameters", "parameters/note/{0}/n", {"value": {}}),
    ):
        with rig.measure(f"put {what}"):
            rig.requests(("PUT", "/api/" + path.format(name), body) for name in names)
    for kind in ("vhosts", "users", "permissions", "topic-permissions", "parameters", "exchanges"):
        with rig.measure(f"list {kind}"):
            rig.api("GET", f"/api/{kind}")
    with rig.measure("export"):
        exported = json.loads(rig.api("GET", "/api/definitions"))
    for kind in ("vhosts", "users"):
        with rig.measure(f"delete {kind}"):
            rig.requests(("DELETE", f"/api/{kind}/{name}", None) for name in names)
    with rig.measure("import"):
        rig.api("POST", "/api/definitions", exported)


def definitions_of(vhost, size):
    """Durable queues, each bound to an exchange of its own and to one that they share."""
    names, common = queue_names(size), {"vhost": vhost, "durable": True}
    return {
        "vhosts": [{"name": vhost}],
        "permissions": [{"vhost": vhost, "user": "guest", **ALL_RIGHTS}],
        "queues": [{"name": name, **common} for name in names],
        "exchanges": [{"name": name, "type": "topic", **common} for name in names],
        "bindings": [
            {
                "vhost": vhost,
                "source": source,
                "destination": name,
                "destination_type": "queue",
                "routing_key": name,
            }
            for name in names
            for source in (name, "amq.topic")
        ],
    }


def definitions(rig, size):
    for what in ("import", "import again"):
        with rig.measure(what):
            rig.api("POST", "/api/definitions", definitions_of("v", size))
    for path in (
        "definitions",
        "overview",
        "queues",
        "queues?page=1&sort=messages",
        "exchanges",
        "bindings",
        "exchanges/v/amq.topic/bindings/source",
    ):
        with rig.measure(f"GET {path}"):
            rig.api("GET", f"/api/{path}")
    with rig.measure("scrape metrics"):
        rig.api("GET", "/metrics/per-object")
    for path in ("queues/v/{}", "queues/v/{}/bindings", "bindings/v/e/amq.topic/q/{}"):
        with rig.measure(f"GET {path} for a tenth"):
            names = queue_names(size // 10)
            rig.requests(("GET", "/api/" + path.format(name), None) for name in names)
    with rig.measure("delete the virtual host"):
        rig.api("DELETE", "/api/vhosts/v")


SCENARIOS = {
    "policies": (policies, 500),
    "tenants": (tenants, 300),
    "definitions": (definitions, 1000),
}
