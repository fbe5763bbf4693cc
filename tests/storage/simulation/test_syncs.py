"""What waits for a sync, how long a sync may be put off, and what follows a failed one."""

import pytest

from leveret.storage.errors import StorageError
from leveret.storage.layout import JOURNAL
from tests.storage.simulation.queues import KINDS
from tests.storage.simulation.scenario import LARGE_BODY, Scenario

SLOW_MS = 50
PROMPT_MS = 2


def slow_scene(*queues):
    scene = Scenario()
    scene.disk.sync_ms = lambda: SLOW_MS
    return scene.start(*queues)


def assert_only_the_confirm_is_late(scene):
    other = scene.open_channel()
    other.select_confirms()
    scene.deliveries.clear()
    began_ms = scene.clock.ms
    confirms = scene.send(scene.channel, "plain", bytes(900))
    assert scene.ms_until(lambda: scene.deliveries) < PROMPT_MS
    while not confirms:
        scene.deliveries.clear()
        scene.send(other, "plain", persistent=False)
        scene.send(other, "volatile")
        other.call(KINDS["volatile"].declaration())
        assert (
            scene.ms_until(lambda: other.is_answered() and len(scene.deliveries) == 2) < PROMPT_MS
        )
        before_ms = scene.clock.ms
        scene.wait(5)
        assert scene.clock.ms - before_ms < 5 + PROMPT_MS
    assert scene.clock.ms - began_ms >= SLOW_MS


def test_a_slow_disk_delays_confirms_and_nothing_else():
    scene = slow_scene("plain", "volatile")
    scene.channel.consume("plain", auto_ack=True)
    scene.channel.consume("volatile", auto_ack=True)
    for _ in range(60):
        assert_only_the_confirm_is_late(scene)
    assert scene.disk.syncs["catalog"], "no checkpoint came in between"


def test_a_disk_that_turns_slow_holds_the_loop_for_one_sync_only():
    scene = Scenario().start("plain")
    while not scene.disk.syncs["journal on the loop"]:
        scene.publish("plain")
    scene.disk.sync_ms = lambda: SLOW_MS
    scene.disk.syncs.clear()
    for _ in range(20):
        scene.publish("plain")
    assert scene.disk.syncs["journal on the loop"] <= 1


def test_tiny_syncs_seldom_lengthen_the_journal_and_its_padding_is_no_damage():
    scene = Scenario().start("plain")
    lengths = []
    for _ in range(100):
        scene.publish("plain")
        lengths.append(sum(scene.disk.sizes(JOURNAL).values()))
    assert lengths[-1] > scene.node.store.journal.sealed_offset
    assert len(set(lengths[50:])) < 8
    assert len(scene.survivors_of_power_cut()) == 100


def test_a_durable_declare_holds_up_no_other_channel():
    scene = slow_scene()
    other = scene.open_channel()
    scene.channel.call(KINDS["plain"].declaration())
    other.call(KINDS["volatile"].declaration())
    assert scene.ms_until(other.is_answered) < PROMPT_MS
    assert scene.ms_until(scene.channel.is_answered) > SLOW_MS - PROMPT_MS


@pytest.mark.parametrize("sync_ms", [0.1, SLOW_MS])
@pytest.mark.parametrize("gap_ms", [0, 1, 30, 101, 120, 500])
def test_an_unconfirmed_persistent_message_is_synced_within_200_ms(sync_ms, gap_ms):
    scene = Scenario().start("plain")
    scene.disk.sync_ms = lambda: sync_ms
    channel, journal = scene.open_channel(), scene.node.store.journal
    scene.send(channel, "plain", b"first")
    scene.wait(gap_ms)
    scene.send(channel, "plain", b"second")
    end_offset = journal.end_offset()
    assert scene.ms_until(lambda: journal.synced_offset >= end_offset) <= 200
    assert [each.body for each in scene.survivors_of_power_cut()] == [b"first", b"second"]


def publish_until_stopped(scene, confirmed):
    for number in range(1000):
        scene.publish("plain", LARGE_BODY if number % 20 == 19 else bytes(300))
        confirmed.append(number)


@pytest.mark.parametrize(
    "site",
    [
        "journal",
        "journal on the loop",
        "journal folder",
        "bodies",
        "bodies folder",
        "segments",
        "segments folder",
        "catalog",
    ],
)
def test_a_failed_sync_stops_the_broker_and_is_not_retried(site):
    scene, confirmed = Scenario().start("plain"), []
    scene.disk.failing_sync = site
    scene.disk.syncs.clear()
    with pytest.raises(StorageError, match="could not"):
        publish_until_stopped(scene, confirmed)
    assert scene.disk.syncs[site] == 1
    scene.disk.failing_sync = None
    assert len(scene.survivors_of_power_cut()) >= len(confirmed)


def test_a_failed_sync_confirms_nothing():
    scene = Scenario().start("plain")
    scene.disk.failing_sync = JOURNAL
    confirms = scene.send(scene.channel, "plain")
    with pytest.raises(StorageError, match="could not sync the journal"):
        scene.wait(1000)
    assert not confirms


@pytest.mark.parametrize("site", ["journal", "journal folder", "catalog", "root folder"])
def test_a_failed_sync_in_recovery_stops_the_start(site):
    scene = Scenario()
    scene.disk.failing_sync = f"{site} in recovery"
    with pytest.raises(StorageError, match="could not"):
        scene.start()
    assert scene.disk.syncs[scene.disk.failing_sync] == 1
