"""What waits for a sync, how long a sync may be put off, and what follows a failed one."""

import pytest

from leveret.storage.errors import StorageError
from leveret.storage.layout import JOURNAL
from tests.storage.simulation.queues import KINDS
from tests.storage.simulation.scenario import LARGE_BODY, Scenario

SLOW_MS = 50
PROMPT_MS = 2


def slow_scenario(*queues):
    scenario = Scenario()
    scenario.disk.sync_ms = lambda: SLOW_MS
    return scenario.start(*queues)


def assert_only_the_confirm_is_late(scenario):
    other = scenario.open_channel()
    other.select_confirms()
    scenario.deliveries.clear()
    began_ms = scenario.clock.ms
    confirms = scenario.send(scenario.channel, "plain", bytes(900))
    assert scenario.ms_until(lambda: scenario.deliveries) < PROMPT_MS
    while not confirms:
        scenario.deliveries.clear()
        scenario.send(other, "plain", persistent=False)
        scenario.send(other, "volatile")
        other.call(KINDS["volatile"].declaration())
        assert (
            scenario.ms_until(lambda: other.is_answered() and len(scenario.deliveries) == 2)
            < PROMPT_MS
        )
        before_ms = scenario.clock.ms
        scenario.wait(5)
        assert scenario.clock.ms - before_ms < 5 + PROMPT_MS
    assert scenario.clock.ms - began_ms >= SLOW_MS


def test_a_slow_disk_delays_confirms_and_nothing_else():
    scenario = slow_scenario("plain", "volatile")
    scenario.channel.consume("plain", auto_ack=True)
    scenario.channel.consume("volatile", auto_ack=True)
    for _ in range(60):
        assert_only_the_confirm_is_late(scenario)
    assert scenario.disk.syncs["catalog"], "no checkpoint came in between"


def test_a_disk_that_turns_slow_holds_the_loop_for_one_sync_only():
    scenario = Scenario().start("plain")
    while not scenario.disk.syncs["journal on the loop"]:
        scenario.publish("plain")
    scenario.disk.sync_ms = lambda: SLOW_MS
    scenario.disk.syncs.clear()
    for _ in range(20):
        scenario.publish("plain")
    assert scenario.disk.syncs["journal on the loop"] <= 1


def test_tiny_syncs_seldom_lengthen_the_journal_and_its_padding_is_no_damage():
    scenario = Scenario().start("plain")
    lengths = []
    for _ in range(100):
        scenario.publish("plain")
        lengths.append(sum(scenario.disk.sizes(JOURNAL).values()))
    assert lengths[-1] > scenario.node.store.journal.sealed_offset
    assert len(set(lengths[50:])) < 8
    assert len(scenario.survivors_of_power_cut()) == 100


def test_a_durable_declare_holds_up_no_other_channel():
    scenario = slow_scenario()
    other = scenario.open_channel()
    scenario.channel.call(KINDS["plain"].declaration())
    other.call(KINDS["volatile"].declaration())
    assert scenario.ms_until(other.is_answered) < PROMPT_MS
    assert scenario.ms_until(scenario.channel.is_answered) > SLOW_MS - PROMPT_MS


@pytest.mark.parametrize("sync_ms", [0.1, SLOW_MS])
@pytest.mark.parametrize("gap_ms", [0, 1, 30, 101, 120, 500])
def test_an_unconfirmed_persistent_message_is_synced_within_200_ms(sync_ms, gap_ms):
    scenario = Scenario().start("plain")
    scenario.disk.sync_ms = lambda: sync_ms
    channel, journal = scenario.open_channel(), scenario.node.store.journal
    scenario.send(channel, "plain", b"first")
    scenario.wait(gap_ms)
    scenario.send(channel, "plain", b"second")
    end_offset = journal.end_offset()
    assert scenario.ms_until(lambda: journal.synced_offset >= end_offset) <= 200
    assert [delivery.body for delivery in scenario.survivors_of_power_cut()] == [
        b"first",
        b"second",
    ]


def publish_until_stopped(scenario, confirmed):
    for number in range(1000):
        scenario.publish("plain", LARGE_BODY if number % 20 == 19 else bytes(300))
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
    scenario, confirmed = Scenario().start("plain"), []
    scenario.disk.failing_sync = site
    scenario.disk.syncs.clear()
    with pytest.raises(StorageError, match="could not"):
        publish_until_stopped(scenario, confirmed)
    assert scenario.disk.syncs[site] == 1
    scenario.disk.failing_sync = None
    assert len(scenario.survivors_of_power_cut()) >= len(confirmed)


def test_a_failed_sync_confirms_nothing():
    scenario = Scenario().start("plain")
    scenario.disk.failing_sync = JOURNAL
    confirms = scenario.send(scenario.channel, "plain")
    with pytest.raises(StorageError, match="could not sync the journal"):
        scenario.wait(1000)
    assert not confirms


@pytest.mark.parametrize("site", ["journal", "journal folder", "catalog", "root folder"])
def test_a_failed_sync_in_recovery_stops_the_start(site):
    scenario = Scenario()
    scenario.disk.failing_sync = f"{site} in recovery"
    with pytest.raises(StorageError, match="could not"):
        scenario.start()
    assert scenario.disk.syncs[scenario.disk.failing_sync] == 1
