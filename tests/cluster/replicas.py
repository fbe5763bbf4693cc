"""What etcd says of a cluster's replicated queues."""

import msgspec

from leveret.cluster.replica_group import ReplicaGroup
from tests.support.waiting import wait_until


def groups(cluster):
    states = cluster.etcd.values("/leveret/default/state/")
    return {key: msgspec.json.decode(value, type=ReplicaGroup) for key, value in states.items()}


def wait_until_in_sync(cluster, count=3):
    wait_until(lambda: {len(group.in_sync) for group in groups(cluster).values()} == {count})


def all_running(cluster):
    cluster.start(*[node for node in cluster.nodes if not node.is_running])
    return cluster.nodes
