"""Definitions files in a cluster."""

from tests.cluster.harness import Cluster
from tests.management.client import Api


def test_policies_share_revisions_and_a_protection_holds_on_every_node(tmp_path):
    rule = {"vhost": "v", "definition": {"max-length": 1}}
    with Cluster(tmp_path, size=2) as cluster:
        first, second = (Api.of(node) for node in cluster.nodes)
        first.post(
            "definitions",
            vhosts=[{"name": "v", "metadata": {"protected_from_deletion": True}}],
            queues=[{"name": f"q{n}", "vhost": "v"} for n in range(10)],
        )
        before = cluster.etcd.revision()
        policies = [{"name": f"p{n}", "pattern": f"^q{n}$"} | rule for n in range(200)]
        first.post("definitions", policies=policies)
        assert cluster.etcd.revision() - before <= 50  # Each is a pass over every node's queues.
        assert [queue["policy"] for queue in second.get("queues/v")] == [f"p{n}" for n in range(10)]
        assert second.status("DELETE", "vhosts/v") == 412
        second.delete("vhosts/v/deletion/protection")
        first.delete("vhosts/v")
