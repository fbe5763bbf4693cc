"""The store is emptied and rebuilt from one node, alone and among other faults."""

import pytest

from tests.cluster.simulation.run import Focus, simulate

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    "focus",
    [
        Focus(faults=("store_lost",)),
        Focus(faults=("store_lost", "crash")),
        Focus(faults=("partition", "store_lost")),
        # Without clock skew, under which a node that missed one rebuild may number the next lower.
        Focus(features=(), faults=("store_lost", "store_lost")),
    ],
)
def test_a_rebuild_loses_no_confirmed_message(focus):
    results = {seed: simulate(seed, focus) for seed in range(8)}

    assert {seed: result.failure for seed, result in results.items() if result.failure} == {}
    assert all(result.reached["fault: store_lost"] for result in results.values())
