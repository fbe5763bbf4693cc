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
        scene = Scenario(seed)
        scene.disk.crash_after(operations)
        with suppress(Crash):
            scene.start()
        scene.disk.end_process()
        scene.start("plain").publish("plain", b"kept")
        assert [each.body for each in scene.survivors_of_power_cut()] == [b"kept"]


@pytest.mark.parametrize("seed", POWER_CUTS)
def test_a_checkpoint_that_a_kill_left_unsynced_is_not_rolled_back_later(seed):
    scene = Scenario(seed).start("plain")
    scene.publish("plain", b"kept")
    scene.disk.crash_after(0, ("sync", "catalog"))
    with pytest.raises(Crash):
        scene.checkpoint()
    scene.disk.end_process()
    scene.start()
    assert [each.body for each in scene.survivors_of_power_cut()] == [b"kept"]


def test_a_get_that_waits_for_the_disk_leaves_the_loop_idle():
    scene = Scenario().start("rejecting", "dead")
    scene.publish("rejecting")
    scene.call(spec.Basic.Get(queue="rejecting"))
    scene.channel.cast(spec.Basic.Reject(1, requeue=False))
    scene.publish("rejecting")
    scene.checkpoint()
    scene.disk.lacks_descriptors = True
    turns_before = scene.node.host.turns
    scene.channel.call(spec.Basic.Get(queue="rejecting"))
    scene.wait(100)
    assert not scene.channel.is_answered()
    assert scene.node.host.turns - turns_before < 20


def test_a_rejection_that_a_clean_stop_cuts_short_comes_back_flagged():
    scene = Scenario().start("rejecting", "dead")
    scene.publish("rejecting")
    scene.checkpoint()
    scene.call(spec.Basic.Get(queue="rejecting"))
    scene.channel.cast(spec.Basic.Reject(1, requeue=False))
    scene.node.stop()
    (survivor,) = scene.survivors_of_power_cut()
    assert survivor.queue == "dead" or survivor.redelivered


def test_a_commit_waits_for_an_ack_that_only_extends_the_last_journal_entry():
    scene = Scenario().start("plain")
    transactional = scene.open_channel()
    transactional.call(spec.Tx.Select())
    for channel in (scene.channel, transactional):
        scene.publish("plain")
        channel.call(spec.Basic.Get(queue="plain"))
        scene.wait(10)
    scene.disk.sync_ms = lambda: 50
    scene.channel.cast(spec.Basic.Ack(1))
    transactional.cast(spec.Basic.Ack(1))
    transactional.call(spec.Tx.Commit())
    assert scene.ms_until(transactional.is_answered) >= 50
    assert not scene.survivors_of_power_cut()


@pytest.mark.parametrize(("exchange", "header"), [("", "x-deliver-after"), ("later", "x-delay")])
def test_a_delayed_message_whose_release_a_crash_undoes_comes_back_flagged(exchange, header):
    scene = Scenario().start("plain")
    arguments = {"x-delayed-type": "fanout"}
    scene.call(
        spec.Exchange.Declare(0, "later", "x-delayed-message", False, True, arguments=arguments)
    )
    scene.call(spec.Queue.Bind(0, "plain", "later"))
    scene.call(spec.Basic.Qos(prefetch_count=1))
    scene.channel.consume("plain", auto_ack=False)
    scene.publish("plain", b"delivered", exchange=exchange, headers={header: 500})
    scene.publish("plain", b"not yet due", exchange=exchange, headers={header: 5000})
    scene.wait(400)
    before_the_release = scene.disk.copy(scene.clock, Random(0))
    scene.node.run_until(lambda: scene.deliveries, "a delivery")
    scene.wait(1)
    scene.disk = before_the_release
    flags = [(each.body, each.redelivered) for each in drain(scene.start().node)]
    assert flags == [(b"delivered", True), (b"not yet due", False)]


def test_a_get_that_waits_for_the_scan_of_groups_leaves_the_loop_idle():
    scene = Scenario().start("grouped")
    scene.publish("grouped", headers={"x-group-id": "a"})
    scene.checkpoint()
    scene.disk.lacks_descriptors = True
    turns_before = scene.node.host.turns
    scene.channel.call(spec.Basic.Get(queue="grouped"))
    scene.wait(100)
    assert not scene.channel.is_answered()
    assert scene.node.host.turns - turns_before < 20


def test_a_deletion_that_a_crash_undoes_has_forgotten_no_key():
    keyed = {"x-deduplication-header": "key"}
    scene = Scenario().start("unique", "dead")
    scene.publish("unique", b"rejected")
    scene.checkpoint()
    scene.call(spec.Basic.Get(queue="unique"))
    scene.disk.lacks_descriptors = True  # So its dead letter holds up the deletion.
    scene.channel.cast(spec.Basic.Reject(1, requeue=False))
    deleter = scene.open_channel()
    scene.wait(10)
    properties = spec.BasicProperties(delivery_mode=2, headers=keyed)
    deleter.publish("", "unique", properties, b"original")
    deleter.call(spec.Queue.Delete(queue="unique"))
    scene.wait(500)
    scene.disk.cut_power()
    scene.start().publish("unique", b"resent", headers=keyed)
    assert [each.body for each in drain(scene.node)] == [b"rejected", b"original"]


def test_keys_that_lapse_while_the_journal_waits_are_not_stored_afterwards():
    scene = Scenario().start("once-briefly")
    scene.wait(10)
    scene.disk.sync_ms = lambda: 3000  # The journal waits for a body file's sync.
    scene.send(scene.channel, "once-briefly", LARGE_BODY)
    scene.wait(10)
    scene.send(scene.channel, "once-briefly", headers={"x-deduplication-header": "key"})
    scene.wait(2000)
    scene.disk.sync_ms = lambda: 0.1
    scene.wait(10_000)
    assert len(drain(scene.node)) == 2
