"""The simulation finds each fault that mutations.py puts into the source."""

import pytest

from tests.cluster.simulation.mutations import MUTATIONS
from tests.cluster.simulation.run import simulate
from tests.support.steps import run_interpreted

# If the recorded seed no longer catches its mutation, the search for another can take minutes.
pytestmark = [pytest.mark.leveret_only, pytest.mark.timeout(600)]


def find_seed(index):
    return list(MUTATIONS.values())[index].find_seed()


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_seed_catches_the_mutation(name):
    (seed,) = run_interpreted(find_seed, list(MUTATIONS).index(name))

    assert seed is not None
    assert simulate(seed, MUTATIONS[name].focus).failure == ""
