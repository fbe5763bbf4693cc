import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import DEADLINE_S

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(broker_url):
    def run(name):
        result = subprocess.run(
            [sys.executable, EXAMPLES / name],
            env=os.environ | {"AMQP_URL": broker_url},
            capture_output=True,
            text=True,
            timeout=DEADLINE_S,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def test_the_work_queue_finishes_every_job_once_despite_a_failed_worker(run_example):
    output = "\n".join(run_example("work_queue.py"))
    assert sorted(re.findall(r"worker \d resized (.*)", output)) == [
        "beach.jpg (redelivered)",
        "city.jpg",
        "forest.jpg",
        "harbour.jpg",
    ]
    assert set(re.findall(r"worker (\d)", output)) == {"1", "2"}


def test_each_subscriber_receives_what_matches_its_pattern(run_example):
    assert run_example("publish_subscribe.py") == [
        "audit received order.paid: order 17",
        "audit received user.created: Ada",
        "audit received user.deleted: Bob",
        "shipping received order.paid: order 17",
        "welcome received user.created: Ada",
    ]


def test_rpc_calls_get_their_answers(run_example):
    assert run_example("rpc.py") == ["3 squared is 9", "12 squared is 144"]


def test_only_the_unpaid_order_is_cancelled(run_example):
    assert run_example("cancel_unpaid_order.py") == [
        "order 1 placed",
        "order 2 placed",
        "order 1 is paid: kept",
        "order 2 is unpaid: cancelled",
    ]


@pytest.mark.leveret_only
def test_the_worker_retries_until_it_succeeds_or_the_queue_gives_up(run_example):
    assert sorted(run_example("retrying_worker.py")) == [
        "flaky.example answered on attempt 3",
        *[f"flaky.example failed on attempt {number}" for number in (1, 2)],
        *[f"gone.example failed on attempt {number}" for number in (1, 2, 3, 4)],
        "gone.example was given up",
        "sound.example answered on attempt 1",
    ]


@pytest.mark.leveret_only
def test_four_workers_keep_each_customers_order(run_example):
    output = "\n".join(run_example("ordered_customers.py"))
    for customer in ("Ada", "Bob", "Cyd", "Dev", "Eve", "Fay"):
        assert re.findall(rf"{customer} (\w+)", output) == ["placed", "paid", "packed", "shipped"]
    assert len(set(re.findall(r"worker \d", output))) > 1


@pytest.mark.leveret_only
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
