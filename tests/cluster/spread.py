"""For `pytest --spread`."""

from tests.management.client import Api

_BALLAST = 50


def place_queues_anywhere(cluster, is_mirrored):
    """Away from the second node, which has each test's first connection, and on both others."""
    api = Api(cluster.nodes[1].http_url)
    ballast = [{"name": f"ballast-{number}", "vhost": "/"} for number in range(_BALLAST)]
    api.post("definitions", queues=ballast)
    definition = {"queue-leader-locator": "balanced"} | ({"ha-mode": "all"} if is_mirrored else {})
    policy = {"pattern": "", "definition": definition, "priority": -1}
    api.put("policies/%2F/spread", **policy, **{"apply-to": "queues"})
