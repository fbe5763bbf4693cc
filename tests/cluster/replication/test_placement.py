"""Seeded runs of `choose_placement` and `next_group`, while nodes and zones come and go."""

from random import Random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.replication.placement import choose_placement
from leveret.cluster.replication.protocol.reconfiguration import next_group
from leveret.cluster.replication_policy import ReplicationPolicy

pytestmark = pytest.mark.leveret_only

SEEDS = 200
STEPS_TO_SETTLE = 12


class Model:
    """One queue in a cluster. A node's replica id is its number."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.queue_id = seed
        self.policy = ReplicationPolicy(random.choice([2, 3, 3, 5]), random.random() < 0.7)
        self.zones = {}
        self.linked = set()  # A node that goes down loses its replication link first,
        self.serving = set()  # then its control link,
        self.leased = set()  # and then its lease.
        for _ in range(random.randint(2, 5)):
            self.add_node(random.choice("ab"))
        target = self.target("1", None)
        in_sync = {int(node): node for node in target.nodes}
        minimum = target.minimum_for(len(in_sync))
        self.group = ReplicaGroup(1, "1", "", target.nodes, in_sync, minimum, 0)

    def add_node(self, zone):
        node = str(len(self.zones) + 1)
        self.zones[node] = zone
        self.start(node)

    def start(self, *nodes):
        for state in (self.linked, self.serving, self.leased):
            state.update(nodes)

    def disturb(self):
        random, node = self.random, self.random.choice(list(self.zones))
        zone = [other for other in self.zones if self.zones[other] == self.zones[node]]
        nodes, roll = random.choice([[node], [node], zone]), random.random()
        if roll < 0.15:
            self.add_node(random.choice("abcd"))
        elif roll < 0.45:
            for state in (self.linked, self.serving, self.leased)[: random.randint(1, 3)]:
                state.difference_update(nodes)
        elif roll < 0.85:
            self.start(*nodes)
        else:
            self.change_leader()

    def change_leader(self):
        if able := sorted(self.working(self.group)):
            self.group = replace(self.group, leader=self.random.choice(able))

    def working(self, group):
        return self.linked.intersection(group.in_sync.values())

    def target(self, leader, group):
        peers = {
            node: SimpleNamespace(is_serving=node in self.serving, is_live=node in self.leased)
            for node in self.zones
            if node != leader
        }
        members = SimpleNamespace(local_name=leader, peers=peers, zones=lambda: self.zones)
        is_up = self.linked.__contains__
        return choose_placement(members, self.queue_id, self.policy, leader, group, is_up)

    def step(self, chance_to_catch_up):
        """Let the leader make its next change, and check it."""
        if self.group.leader not in self.linked:
            self.change_leader()
            return
        old, count = self.group, self.policy.replica_count
        caught_up = {
            int(node): node
            for node in old.nodes
            if node in self.linked and self.random.random() < chance_to_catch_up
        }
        new = self.group = next_group(
            old,
            self.target(old.leader, old),
            caught_up,
            lambda _, node: node not in self.linked,
            self.linked.__contains__,
        )
        assert len(self.working(new)) >= min(len(self.working(old)), count), (old, new)
        assert old.minimum <= new.minimum <= (count // 2 + 1 if self.policy.is_quorum else 1)
        assert new.minimum <= len(new.in_sync)

    def settle(self):
        """Check that the group comes to rest, and that no change of leader moves a replica."""
        for _ in range(STEPS_TO_SETTLE):
            self.step(1)
        settled = self.group
        for _ in range(STEPS_TO_SETTLE):
            self.change_leader()
            self.step(1)
            assert replace(self.group, leader=settled.leader) == settled


def test_replicas_spread_over_the_zones_with_no_needless_loss_of_one():
    for seed in range(SEEDS):
        print("seed", seed)
        model = Model(seed)
        for _ in range(40):
            model.disturb()
            for _ in range(model.random.randint(0, 2)):
                model.step(0.3)
        model.settle()
        model.start(*model.zones)
        model.settle()

        group, zones = model.group, model.zones
        count = min(model.policy.replica_count, len(zones))
        assert sorted(group.in_sync.values()) == sorted(group.nodes)
        assert len(group.nodes) == count
        held = [zones[node] for node in group.nodes]
        fullest = max(map(held.count, held))
        assert all(held.count(zones[node]) >= fullest - 1 for node in zones.keys() - group.nodes)
