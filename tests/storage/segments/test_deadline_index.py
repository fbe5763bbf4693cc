"""A segment's deadline index, checked against a plain list."""

from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.runtime.scheduler import NEVER
from leveret.storage.segments.deadline_index import DeadlineIndex
from tests.support.strategies import seeded

NOW_MS = 1_700_000_000_000
RANGE_MS = 2**25

# A deadline, a slot and a size.
rows = st.tuples(
    (
        st.integers(-5, 5) | st.sampled_from([-(10**11), -RANGE_MS, RANGE_MS - 1, RANGE_MS, 10**11])
    ).map(lambda after_ms: NOW_MS + after_ms),
    st.integers(0, 2**15 - 1),
    st.integers(0, 2**20),
)


def build_index(initial_rows, rows_max):
    index = DeadlineIndex(rows_max)
    for row in initial_rows:
        index.add(*row)
    index.finish()
    return index


@settings(seeded, max_examples=150)
@given(st.lists(rows, max_size=12), st.lists(st.none() | rows, max_size=16), st.integers(1, 4))
def test_always_knows_the_soonest_deadline(initial_rows, added_or_popped, rows_max):
    index, remaining = build_index(initial_rows, rows_max), list(initial_rows)
    for row in added_or_popped + [None] * 10:
        soonest_ms = min((deadline_ms for deadline_ms, _, _ in remaining), default=NEVER)
        assert index.next_deadline_ms() == soonest_ms
        if row is not None:
            index.add(*row)
            remaining.append(row)
        elif not index.is_empty():
            remaining.remove((soonest_ms, *index.pop()))


@seeded
@given(st.lists(rows, max_size=12), st.integers(1, 4))
def test_keeps_as_many_rows_as_it_may(initial_rows, rows_max):
    index, kept = build_index(initial_rows, rows_max), []
    while not index.is_empty():
        kept.append((index.next_deadline_ms(), *index.pop()))
    rows = sorted(initial_rows)
    assert kept == [row for row in rows if row[0] < rows[0][0] + RANGE_MS][:rows_max]


def test_deadline_long_past_is_exact():
    index = build_index([(1, 7, 9)], 4)
    assert index.next_deadline_ms() == 1
    assert index.pop() == (7, 9)
