"""The benchmark of growth still runs, and tells a quadratic cost from a linear one."""

import pytest

from benchmarks.growth.__main__ import SCENARIOS, is_past
from benchmarks.growth.rig import FIXED, N_LOG_N, SCATTERED, Cost, run

pytestmark = pytest.mark.leveret_only


def test_a_scenario_reports_the_cpu_time_of_each_operation():
    costs = run(SCENARIOS["requeue"][0], 100)
    assert list(costs) == ["in order", "in reverse", "in random order"]
    assert all(cost.seconds > 0 for cost in costs.values())


@pytest.mark.parametrize(
    ("kind", "allowed", "past"), [(N_LOG_N, 13, 100), (SCATTERED, 40, 100), (FIXED, 1.3, 10)]
)
def test_only_growth_beyond_n_log_n_fails(kind, allowed, past):
    assert not is_past(Cost(1, kind), Cost(allowed, kind), 1000)
    assert is_past(Cost(1, kind), Cost(past, kind), 1000)
