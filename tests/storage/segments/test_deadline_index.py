from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.runtime.scheduler import NEVER
from leveret.storage.segments.deadline_index import DeadlineIndex
from tests.support.strategies import seeded

NOW_MS = 1_700_000_000_000
REACH_MS = 2**25

# A deadline, a slot and a size.
rows = st.tuples(
    (
        st.integers(-5, 5) | st.sampled_from([-(10**11), -REACH_MS, REACH_MS - 1, REACH_MS, 10**11])
    ).map(lambda after_ms: NOW_MS + after_ms),
    st.integers(0, 2**15 - 1),
    st.integers(0, 2**20),
)


def built(gathered, rows_max):
    timetable = DeadlineIndex(rows_max)
    for row in gathered:
        timetable.add(*row)
    timetable.finish()
    return timetable


@settings(seeded, max_examples=150)
@given(st.lists(rows, max_size=12), st.lists(st.none() | rows, max_size=16), st.integers(1, 4))
def test_always_knows_the_soonest_deadline(gathered, added_or_popped, rows_max):
    timetable, waiting = built(gathered, rows_max), list(gathered)
    for row in added_or_popped + [None] * 10:
        soonest_ms = min((deadline_ms for deadline_ms, _, _ in waiting), default=NEVER)
        assert timetable.next_deadline_ms() == soonest_ms
        if row is not None:
            timetable.add(*row)
            waiting.append(row)
        elif not timetable.is_empty():
            waiting.remove((soonest_ms, *timetable.pop()))


@seeded
@given(st.lists(rows, max_size=12), st.integers(1, 4))
def test_keeps_as_many_rows_as_it_may(gathered, rows_max):
    timetable, kept = built(gathered, rows_max), []
    while not timetable.is_empty():
        kept.append((timetable.next_deadline_ms(), *timetable.pop()))
    rows = sorted(gathered)
    assert kept == [row for row in rows if row[0] < rows[0][0] + REACH_MS][:rows_max]


def test_deadline_long_past_is_exact():
    timetable = built([(1, 7, 9)], 4)
    assert timetable.next_deadline_ms() == 1
    assert timetable.pop() == (7, 9)
