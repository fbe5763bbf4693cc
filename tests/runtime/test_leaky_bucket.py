"""Nodes that share a rate, and hear of each other's use only later."""

import pytest

from leveret.runtime.leaky_bucket import LeakyBucket

SECONDS = 60
REPORT_MS = 50


def used_by_nodes(rate, wanted_per_second):
    """Return each node's use a second. One that wants None takes all that it can."""
    buckets = [LeakyBucket(float(rate), 0) for _ in wanted_per_second]
    used, reported = [0] * len(buckets), [0] * len(buckets)
    for now_ms in range(0, 1000 * SECONDS, 5):
        for node, (bucket, wanted) in enumerate(zip(buckets, wanted_per_second, strict=True)):
            amount = bucket.room(now_ms)
            if wanted is not None:
                amount = min(amount, wanted * (now_ms // 1000) - used[node])
            bucket.add(amount, now_ms)
            used[node] += amount
            if now_ms % REPORT_MS == 0 and used[node] > reported[node]:
                for other in buckets:
                    if other is not bucket:
                        other.add_for_peer(str(node), used[node] - reported[node], now_ms)
                reported[node] = used[node]
    return [amount / SECONDS for amount in used]


@pytest.mark.parametrize(
    ("rate", "wanted", "expected"),
    [
        (300, [None, 0, 0], [300, 0, 0]),
        (300, [None, None, None], [100, 100, 100]),
        (300, [None, None, 20], [140, 140, 20]),
        (300, [None, 50], [250, 50]),
        (3, [None, None, None], [1, 1, 1]),
    ],
)
def test_nodes_split_a_rate_evenly_among_those_that_want_it(rate, wanted, expected):
    assert used_by_nodes(rate, wanted) == pytest.approx(expected, rel=0.04)
