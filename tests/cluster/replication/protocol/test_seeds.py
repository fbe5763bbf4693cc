"""The first seeds of the simulation."""

import pytest

from tests.cluster.replication.protocol.chaos import Chaos


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_no_seed_breaks_a_promise(first):
    for seed in range(first, first + 100):
        print("seed", seed)
        Chaos(seed).play()


def test_a_seed_replays_exactly():
    def trace():
        lines = []
        Chaos(3, trace=lambda *words: lines.append(repr(words))).play()
        return lines

    assert trace() == trace() != []
