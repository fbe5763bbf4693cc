"""How the state machines are run."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

LONG_RUNS = int(os.environ.get("LEVERET_MODEL_RUNS", 0))

machine_settings = settings(
    stateful_step_count=60,
    derandomize=not LONG_RUNS,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def one_of(*values):
    return st.sampled_from(values)
