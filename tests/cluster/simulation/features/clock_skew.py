"""Nodes whose clocks differ by seconds, which must change no TTL, delay or retry."""

from tests.cluster.simulation.feature import Feature


class ClockSkew(Feature):
    def __init__(self, world, random):
        super().__init__(world, random)
        for node in world.nodes.values():
            node.clock_ahead = random.choice([0, 7, -40])
