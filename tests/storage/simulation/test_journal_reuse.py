"""A busy journal overwrites its old files."""

import pytest

from leveret.storage.backup import BackupSnapshot
from leveret.storage.layout import JOURNAL
from tests.storage.simulation.errors import Crash
from tests.storage.simulation.scenario import LIMITS, Scenario


@pytest.fixture
def scenario():
    scenario = Scenario().start("plain")
    scenario.renames, scenario.published = [], []

    def watch(operation, name, _extent):
        if operation == "rename":
            scenario.renames.append(name)

    scenario.disk.watch = watch
    return scenario


def publish_until(scenario, done):
    while not done():
        scenario.published.append(b"%900d" % len(scenario.published))
        scenario.publish("plain", scenario.published[-1])


def test_old_batches_in_a_reused_file_are_not_replayed(scenario):
    publish_until(scenario, lambda: scenario.renames)
    count = len(scenario.published) + 3
    publish_until(scenario, lambda: len(scenario.published) == count)
    journal = scenario.node.store.journal
    assert journal.padded_offset - journal.sealed_offset > LIMITS.checkpoint_bytes // 2
    assert len(scenario.survivors_of_power_cut()) == count


def test_no_file_is_reused_under_a_backup(scenario):
    publish_until(scenario, lambda: scenario.renames)
    snapshot = BackupSnapshot(scenario.node.store)
    scenario.node.run_until(lambda: snapshot.taken.done, "a snapshot")

    def contents():
        return {name: scenario.disk.peek(name)[:size] for name, size in snapshot.lengths.items()}

    before, checkpoints = contents(), scenario.node.store.checkpointer
    goal = checkpoints.journal_start + 4 * LIMITS.checkpoint_bytes
    publish_until(scenario, lambda: checkpoints.journal_start > goal)
    assert contents() == before
    snapshot.release()
    publish_until(scenario, lambda: len(scenario.renames) > 1)


def test_a_clean_stop_leaves_no_old_batch_behind(scenario):
    publish_until(scenario, lambda: scenario.renames)
    stopped = scenario.node.broker.stop()
    scenario.node.run_until(lambda: stopped.done, "the stop")
    assert list(scenario.disk.sizes(JOURNAL).values()) == [0]


def test_a_long_file_that_a_crash_left_behind_is_freed(scenario):
    publish_until(scenario, lambda: scenario.renames)
    checkpoints = scenario.node.store.checkpointer
    scenario.node.run_until(lambda: checkpoints.running.done, "the checkpoint")
    scenario.disk.crash_after(0, ("write", "catalog"))
    with pytest.raises(Crash):
        scenario.checkpoint()
    scenario.disk.end_process()
    assert len(scenario.disk.sizes(JOURNAL)) == 2
    scenario.start().wait(3000)
    assert sum(scenario.disk.sizes(JOURNAL).values()) < LIMITS.checkpoint_bytes // 10
