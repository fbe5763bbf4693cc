"""Seeded runs of the rules for founding and for choosing members, in any order of steps."""

from collections import Counter
from itertools import count
from random import Random

import pytest
from msgspec.structs import replace

from leveret.cluster.builtin_etcd.founding import Status, is_elected, vote_for
from leveret.cluster.builtin_etcd.plan import (
    Candidate,
    ClusterView,
    Member,
    chosen_nodes,
    surplus_member,
)

pytestmark = pytest.mark.leveret_only


class Seed:
    """A node that polls the seeds one at a time, so anything can happen between two answers."""

    def __init__(self, name, random):
        self.status = Status(name, random.randbytes(4).hex(), "", random.randrange(3))
        self.answers = []
        self.has_founded = False

    def step(self, seeds):
        asked = seeds[len(self.answers)]
        self.answers = [] if asked.has_founded else [*self.answers, asked.status]
        if len(self.answers) == len(seeds):
            answers, self.answers = self.answers, []
            self.has_founded = is_elected(self.status, answers)
            boot_ids = sorted(answer.boot_id for answer in answers)
            self.status = replace(self.status, seed_boot_ids=boot_ids, vote=vote_for(answers))


def test_exactly_one_seed_founds_however_they_restart():
    for seed in range(2000):
        random = Random(seed)
        seeds = [Seed(name, random) for name in "abcde"[: random.choice([1, 2, 3, 5])]]
        for step in range(400):
            index = random.randrange(len(seeds))
            if seeds[index].has_founded:
                continue
            if step < 100 and random.random() < 0.05:
                seeds[index] = Seed(seeds[index].status.node, random)
            else:
                seeds[index].step(seeds)
        assert sum(node.has_founded for node in seeds) == 1, seed


def take_a_step(random, nodes, members, wanted, ids):
    """Let one node do what `membership` would. Return the members afterwards."""
    node = random.choice([node for node in nodes if node.is_live])
    own = next((member for member in members if member.node == node.name), None)
    live = {node.name for node in nodes if node.is_live}
    probed = [m if m.node in live else m._replace(problem="down") for m in members]
    view = ClusterView(nodes, probed, wanted)
    if own is None:
        may_add = not any(member.is_learner for member in members)
        if may_add and node.name in chosen_nodes(view):
            return [*members, Member(next(ids), node.name, is_learner=True)]
    elif own.is_learner:
        return [member._replace(is_learner=False) for member in members]
    elif (surplus := surplus_member(view)) is not None:
        return [member for member in members if member.id != surplus.id]
    return members


def has_quorum(nodes, members):
    live = {node.name for node in nodes if node.is_live}
    votes = [member.node in live for member in members if not member.is_learner]
    return 2 * sum(votes) > len(votes)


def test_members_keep_their_quorum_and_settle_over_the_most_zones():
    for seed in range(300):
        random, ids = Random(seed), count(1)
        wanted, zones = random.choice([3, 5]), random.choice(["x", "xy", "xyz"])
        nodes, members = [Candidate("first", "x", is_live=True)], [Member(0, "first", False)]
        for step in range(60):
            victim = random.choice(nodes)
            others = [node for node in nodes if node is not victim]
            changed = random.choice(
                [
                    [*nodes, Candidate(f"n{step}", random.choice(zones), is_live=True)],
                    [*others, victim._replace(is_live=not victim.is_live)],
                    nodes if victim.is_live else others,
                ]
            )
            if len(changed) <= 8 and has_quorum(changed, members):
                nodes, names = changed, {node.name for node in changed}
                members = [m if m.node in names else m._replace(node=None) for m in members]
            members = take_a_step(random, nodes, members, wanted, ids)
            assert has_quorum(nodes, members), seed

        nodes = [node._replace(is_live=True) for node in nodes]
        for _ in range(200):
            members = take_a_step(random, nodes, members, wanted, ids)
        zone_of = {node.name: node.zone for node in nodes}
        used, present = Counter(zone_of[m.node] for m in members), Counter(zone_of.values())
        assert len(members) == min(wanted, len(nodes)), seed
        assert not any(member.is_learner for member in members), seed
        with_spare_nodes = [zone for zone in present if used[zone] < present[zone]]
        assert all(max(used.values()) <= used[zone] + 1 for zone in with_spare_nodes), seed
