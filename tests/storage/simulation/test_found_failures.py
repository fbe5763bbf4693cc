"""Failures that were once real, each staged so that it does not depend on a lucky seed."""

from contextlib import suppress
from random import Random

import pytest
from pika import spec

from tests.storage.simulation.drain import drain
from tests.storage.simulation.errors import Crash
from tests.storage.simulation.scenario import LARGE_BODY, Scenario

POWER_CUTS = range(8)  # Each seed loses a different part of what is unsynced.


@pytest.mark.parametrize("operations", range(14))
def test_a_kill_in_the_first_start_leaves_nothing_unsynced_for_good(operations):
    for seed in POWER_CUTS:
        scenario = Scenario(seed)
        scenario.disk.crash_after(operations)
        with suppress(Crash):
            scenario.start()
        scenario.disk.end_process()
        scenario.start("plain").publish("plain", b"kept")
        assert [delivery.body for delivery in scenario.survivors_of_power_cut()] == [b"kept"]


@pytest.mark.parametrize("seed", POWER_CUTS)
def test_a_checkpoint_that_a_kill_left_unsynced_is_not_rolled_back_later(seed):
    scenario = Scenario(seed).start("plain")
    scenario.publish("plain", b"kept")
    scenario.disk.crash_after(0, ("sync", "catalog"))
    with pytest.raises(Crash):
        scenario.checkpoint()
    scenario.disk.end_process()
    scenario.start()
    assert [delivery.body for delivery in scenario.survivors_of_power_cut()] == [b"kept"]


def test_a_get_that_waits_for_the_disk_leaves_the_loop_idle():
    scenario = Scenario().start("rejecting", "dead")
    scenario.publish("rejecting")
    scenario.call(spec.Basic.Get(queue="rejecting"))
    scenario.channel.cast(spec.Basic.Reject(1, requeue=False))
    scenario.publish("rejecting")
    scenario.checkpoint()
    scenario.disk.lacks_descriptors = True
    turns_before = scenario.node.host.turns
    scenario.channel.call(spec.Basic.Get(queue="rejecting"))
    scenario.wait(100)
    assert not scenario.channel.is_answered()
    assert scenario.node.host.turns - turns_before < 20


def test_a_rejection_that_a_clean_stop_cuts_short_comes_back_flagged():
    scenario = Scenario().start("rejecting", "dead")
    scenario.publish("rejecting")
    scenario.checkpoint()
    scenario.call(spec.Basic.Get(queue="rejecting"))
    scenario.channel.cast(spec.Basic.Reject(1, requeue=False))
    scenario.node.stop()
    (survivor,) = scenario.survivors_of_power_cut()
    assert survivor.queue == "dead" or survivor.redelivered


def test_a_commit_waits_for_an_ack_that_only_extends_the_journals_last_removal():
    scenario = Scenario().start("plain")
    transactional = scenario.open_channel()
    transactional.call(spec.Tx.Select())
    for channel in (scenario.channel, transactional):
        scenario.publish("plain")
        channel.call(spec.Basic.Get(queue="plain"))
        scenario.wait(10)
    scenario.disk.sync_ms = lambda: 50
    scenario.channel.cast(spec.Basic.Ack(1))
    transactional.cast(spec.Basic.Ack(1))
    transactional.call(spec.Tx.Commit())
    assert scenario.ms_until(transactional.is_answered) >= 50
    assert not scenario.survivors_of_power_cut()


@pytest.mark.parametrize(("exchange", "header"), [("", "x-deliver-after"), ("later", "x-delay")])
def test_a_delayed_message_whose_release_a_crash_undoes_comes_back_flagged(exchange, header):
    scenario = Scenario().start("plain")
    arguments = {"x-delayed-type": "fanout"}
    scenario.call(
        spec.Exchange.Declare(0, "later", "x-delayed-message", False, True, arguments=arguments)
    )
    scenario.call(spec.Queue.Bind(0, "plain", "later"))
    scenario.call(spec.Basic.Qos(prefetch_count=1))
    scenario.channel.consume("plain", auto_ack=False)
    scenario.publish("plain", b"delivered", exchange=exchange, headers={header: 500})
    scenario.publish("plain", b"not yet due", exchange=exchange, headers={header: 5000})
    scenario.wait(400)
    before_the_release = scenario.disk.copy(scenario.clock, Random(0))
    scenario.node.run_until(lambda: scenario.deliveries, "a delivery")
    scenario.wait(1)
    scenario.disk = before_the_release
    flags = [(delivery.body, delivery.redelivered) for delivery in drain(scenario.start().node)]
    assert flags == [(b"delivered", True), (b"not yet due", False)]


def test_a_get_that_waits_for_the_scan_of_groups_leaves_the_loop_idle():
    scenario = Scenario().start("grouped")
    scenario.publish("grouped", headers={"x-group-id": "a"})
    scenario.checkpoint()
    scenario.disk.lacks_descriptors = True
    turns_before = scenario.node.host.turns
    scenario.channel.call(spec.Basic.Get(queue="grouped"))
    scenario.wait(100)
    assert not scenario.channel.is_answered()
    assert scenario.node.host.turns - turns_before < 20


def test_a_deletion_that_a_crash_undoes_has_forgotten_no_key():
    keyed = {"x-deduplication-header": "key"}
    scenario = Scenario().start("unique", "dead")
    scenario.publish("unique", b"rejected")
    scenario.checkpoint()
    scenario.call(spec.Basic.Get(queue="unique"))
    scenario.disk.lacks_descriptors = True  # So its dead letter holds up the deletion.
    scenario.channel.cast(spec.Basic.Reject(1, requeue=False))
    deleter = scenario.open_channel()
    scenario.wait(10)
    properties = spec.BasicProperties(delivery_mode=2, headers=keyed)
    deleter.publish("", "unique", properties, b"original")
    deleter.call(spec.Queue.Delete(queue="unique"))
    scenario.wait(500)
    scenario.disk.cut_power()
    scenario.start().publish("unique", b"resent", headers=keyed)
    assert [delivery.body for delivery in drain(scenario.node)] == [b"rejected", b"original"]


def test_keys_that_expire_while_the_journal_waits_are_not_stored_afterwards():
    scenario = Scenario().start("once-briefly")
    scenario.wait(10)
    scenario.disk.sync_ms = lambda: 3000  # The journal waits for a body file's sync.
    scenario.send(scenario.channel, "once-briefly", LARGE_BODY)
    scenario.wait(10)
    scenario.send(scenario.channel, "once-briefly", headers={"x-deduplication-header": "key"})
    scenario.wait(2000)
    scenario.disk.sync_ms = lambda: 0.1
    scenario.wait(10_000)
    assert len(drain(scenario.node)) == 2
