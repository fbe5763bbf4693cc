import re
import subprocess
import sys

import pytest

from tests.test_examples import EXAMPLES, run_example  # noqa: F401

pytestmark = pytest.mark.leveret_only


def test_the_worker_retries_until_it_succeeds_or_the_queue_gives_up(run_example):  # noqa: F811
    assert sorted(run_example("retrying_worker.py")) == [
        "flaky.example answered on attempt 3",
        *[f"flaky.example failed on attempt {number}" for number in (1, 2)],
        *[f"gone.example failed on attempt {number}" for number in (1, 2, 3, 4)],
        "gone.example was given up",
        "sound.example answered on attempt 1",
    ]


def test_four_workers_keep_each_customers_order(run_example):  # noqa: F811
    output = "\n".join(run_example("ordered_customers.py"))
    for customer in ("Ada", "Bob", "Cyd", "Dev", "Eve", "Fay"):
        assert re.findall(rf"{customer} (\w+)", output) == ["placed", "paid", "packed", "shipped"]
    assert len(set(re.findall(r"worker \d", output))) > 1


def test_the_pipeline_counts_right_though_every_part_is_killed():
    result = subprocess.run(
        [sys.executable, EXAMPLES / "exactly_once" / "run.py"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    *kills, verdict = result.stdout.splitlines()
    assert {kill.split()[-1] for kill in kills} == {"broker", "relay", "billing", "bookkeeper"}
    assert verdict == "450 orders, each booked once"
