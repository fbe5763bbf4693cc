"""A short run of the simulation of streams, and proof that it notices each broken rule."""

from functools import cache

import pytest

from leveret.storage.errors import DamageError
from leveret.storage.layout import BODIES, STREAMS
from tests.storage.simulation.errors import BrokenPromiseError
from tests.storage.simulation.streams.workload import AGED, LEADER, SIZED
from tests.storage.simulation.streams.world import PATHS, World

SEEDS = range(25)


@cache
def reached(seed):
    return World(seed).run().reached


# Compiled code cannot be patched, so each of these tampers with the state before every turn.


def show_before_the_sync(store):
    log = store.streams.logs[SIZED]
    log.commit_chunks(log.sealed_offset)


def keep_marks_after_a_cut(store):
    for chunk in store.streams.logs[LEADER].uncommitted:
        chunk.replaced = {}


def leave_tracking_out_of_checkpoints(store):
    for log in store.streams.logs.values():
        log.tracking.is_changed = False


def leave_a_log_out_of_checkpoints(store):
    store.streams.resources.dirty_ids.pop(SIZED, None)


def forget_waiting_readers(store):
    for log in store.streams.logs.values():
        log.awaiting_commit.clear()


def expire_only_when_busy(store):
    store.streams.logs[AGED]._retention._timer.cancel()


def first_failure(**options):
    for seed in range(100):
        try:
            World(seed, **options).run()
        except (BrokenPromiseError, DamageError, FileNotFoundError, KeyError) as error:
            reached(seed)  # Without the fault, the same seed passes.
            return repr(error)
    return ""


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    reached(seed)


def test_the_seeds_reach_every_path():
    assert not set(PATHS) - {path for seed in SEEDS for path in reached(seed)}


@pytest.mark.parametrize("site", ["journal", STREAMS, "streams folder", BODIES])
def test_a_missing_sync_is_caught(site):
    assert first_failure(omitted_sync=site)


@pytest.mark.parametrize(
    ("sabotage", "problem"),
    [
        (show_before_the_sync, "in no state that they had"),
        (keep_marks_after_a_cut, "in no state that they had"),
        (leave_tracking_out_of_checkpoints, "in no state that they had"),
        (leave_a_log_out_of_checkpoints, "in no state that they had"),
        (forget_waiting_readers, "waited in vain for the readers"),
        (expire_only_when_busy, "keeps what has expired"),
    ],
)
def test_a_broken_rule_is_caught(sabotage, problem):
    assert problem in first_failure(sabotage=sabotage)
