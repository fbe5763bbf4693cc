"""A busy journal overwrites its old files."""

import pytest

from leveret.storage.backup import BackupSnapshot
from leveret.storage.layout import JOURNAL
from tests.storage.simulation.errors import Crash
from tests.storage.simulation.scenario import LIMITS, Scenario


@pytest.fixture
def scene():
    scene = Scenario().start("plain")
    scene.renames, scene.published = [], []

    def watch(operation, name, _extent):
        if operation == "rename":
            scene.renames.append(name)

    scene.disk.watch = watch
    return scene


def publish_until(scene, done):
    while not done():
        scene.published.append(b"%900d" % len(scene.published))
        scene.publish("plain", scene.published[-1])


def test_old_batches_in_a_reused_file_are_not_replayed(scene):
    publish_until(scene, lambda: scene.renames)
    count = len(scene.published) + 3
    publish_until(scene, lambda: len(scene.published) == count)
    journal = scene.node.store.journal
    assert journal.padded_offset - journal.sealed_offset > LIMITS.checkpoint_bytes // 2
    assert len(scene.survivors_of_power_cut()) == count


def test_no_file_is_reused_under_a_backup(scene):
    publish_until(scene, lambda: scene.renames)
    snapshot = BackupSnapshot(scene.node.store)
    scene.node.run_until(lambda: snapshot.taken.done, "a snapshot")

    def contents():
        return {name: scene.disk.peek(name)[:size] for name, size in snapshot.lengths.items()}

    before, checkpoints = contents(), scene.node.store.checkpointer
    goal = checkpoints.journal_start + 4 * LIMITS.checkpoint_bytes
    publish_until(scene, lambda: checkpoints.journal_start > goal)
    assert contents() == before
    snapshot.release()
    publish_until(scene, lambda: len(scene.renames) > 1)


def test_a_clean_stop_leaves_no_old_batch_behind(scene):
    publish_until(scene, lambda: scene.renames)
    stopped = scene.node.broker.stop()
    scene.node.run_until(lambda: stopped.done, "the stop")
    assert list(scene.disk.sizes(JOURNAL).values()) == [0]


def test_a_long_file_that_a_crash_left_behind_is_freed(scene):
    publish_until(scene, lambda: scene.renames)
    checkpoints = scene.node.store.checkpointer
    scene.node.run_until(lambda: checkpoints.running.done, "the checkpoint")
    scene.disk.crash_after(0, ("write", "catalog"))
    with pytest.raises(Crash):
        scene.checkpoint()
    scene.disk.end_process()
    assert len(scene.disk.sizes(JOURNAL)) == 2
    scene.start().wait(3000)
    assert sum(scene.disk.sizes(JOURNAL).values()) < LIMITS.checkpoint_bytes // 10
