"""Rates and samples, on a simulated clock."""

import tracemalloc

from leveret.management.statistics.history import History, SampleRange

START = 1_000_000


def sample(history, seconds, readings):
    history.advance(START + seconds * 1000)
    for key, value in readings.items():
        history.record(key, START + seconds * 1000, [value])
    history.finish()


def details(history, seconds, value, span=None, keys=("q",)):
    return history.with_details(keys, [value], START + seconds * 1000, span)[1]


def test_a_steady_flow_has_its_rate_until_it_stops():
    history = History(1, START)
    for seconds in (0, 5, 10, 15):
        sample(history, seconds, {"q": seconds * 100})
    assert details(history, 17, 1700).rate == 100
    sample(history, 20, {"q": 1700})
    history.advance(START + 25_000)  # An idle round.
    assert details(history, 26, 1700).rate == 0
    assert details(history, 30, 1800).rate == 10


def test_recovered_counts_are_not_an_increase():
    history = History(1, START, only_rises=False)
    sample(history, 0, {"q": 500})
    assert details(history, 2, 500).rate == 0
    assert details(history, 2, 400).rate == -50


def test_samples_go_back_to_the_start_and_add_up_over_objects():
    history = History(1, START)
    for seconds in (0, 5, 10):
        sample(history, seconds, {"q": seconds, "r": seconds})
    shown = details(history, 11, 22, SampleRange(60_000, 5000), ("q", "r"))
    assert [(sample.timestamp - START, sample.sample) for sample in shown.samples] == [
        (11_000, 22), (5000, 10), (0, 0),
    ]  # fmt: skip
    assert shown.avg_rate == 2


def test_an_object_that_is_gone_is_forgotten():
    history = History(1, START)
    for seconds, readings in ((0, {}), (5, {"q": 7}), (10, {"q": 7}), (15, {})):
        sample(history, seconds, readings)
    assert details(history, 16, 0, SampleRange(10_000, 5000)).avg == 0


def test_many_busy_objects_keep_their_rates_in_bounded_memory():
    width, count = 100, 1000  # Unbounded, thirty rounds would take 24 MB.
    history = History(width, START)
    tracemalloc.start()
    for number in range(30):
        history.advance(START + number * 5000)
        for key in range(count):
            history.record(key, START + number * 5000, [number * 50] * width)
        history.finish()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 8 << 20
    shown = history.with_details([7], [1500] * width, START + 150_000, SampleRange(600_000, 5000))[
        1
    ]
    assert shown.rate == 10
    assert 2 < len(shown.samples) < 30
