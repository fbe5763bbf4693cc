"""The store is emptied and rebuilt from one node, alone and among other faults."""

import pytest

from tests.cluster.simulation.run import Focus, simulate

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    "faults",
    [("store_lost",), ("store_lost", "crash"), ("partition", "store_lost"), ("store_lost",) * 2],
)
def test_a_rebuild_loses_no_confirmed_message(faults):
    results = {seed: simulate(seed, Focus(faults=faults)) for seed in range(8)}

    assert {seed: result.failure for seed, result in results.items() if result.failure} == {}
    assert all(result.reached["fault: store_lost"] for result in results.values())
