"""Messages and bindings whose definitions are lost."""

import time

import pytest

from leveret.broker.definitions.repair import SurvivingDefinitions
from leveret.broker.records import QueueRecord, encode_record
from leveret.storage.repair.report import Report
from tests.storage.repair.steps import recovered_queue, repair
from tests.support.files import flip, flip_bit, spoil_row
from tests.support.messaging import drain, is_routed, queue_exists, reject_next
from tests.support.running import bodies_in, fill, store

pytestmark = pytest.mark.leveret_only


def test_messages_outlive_the_definition_of_their_queue(broker, data_dir, ending):
    arguments = {"x-max-priority": 5, "x-dead-letter-exchange": "missing", "x-note": "flip here"}
    channel = broker.channel()
    channel.queue_declare(
        "lost", durable=True, arguments=arguments | {"x-dead-letter-strategy": "at-least-once"}
    )
    channel.queue_declare("kept", durable=True)
    for queue in ("lost", "kept"):
        channel.queue_bind(queue, "amq.direct", queue)
    store(channel, "lost", b"held dead letter")
    reject_next(channel, "lost")
    store(channel, "lost", b"low")
    store(channel, "lost", b"high", priority=4, expiration="1000")
    getattr(broker, ending)()
    if ending == "kill":
        flip(data_dir / "journal", b"flip here")
    else:
        spoil_row(data_dir, "definition/", b"flip here")
    time.sleep(1)

    output = repair(data_dir)

    assert "the binding of queue 'lost' to exchange 'amq.direct' with key 'lost' has lost" in output
    channel = broker.start().channel()
    assert sorted(drain(channel, recovered_queue(output))) == [b"held dead letter", b"high", b"low"]
    assert not queue_exists(channel.connection, "lost")
    assert is_routed(channel, "kept", "amq.direct")


def test_bindings_of_a_lost_exchange_are_dropped(broker, data_dir):
    channel = broker.channel()
    channel.exchange_declare("lost", durable=True, arguments={"note": "flip here"})
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "lost")
    channel.exchange_bind("lost", "amq.fanout")
    broker.kill()
    flip(data_dir / "journal", b"flip here")

    output = repair(data_dir)

    assert "it seems to have declared exchange 'lost'" in output
    assert output.count("the binding is dropped") == 2
    assert not is_routed(broker.start().channel(), "", "amq.fanout")


def test_a_queue_whose_deletion_is_lost_does_not_displace_its_successor(broker, data_dir):
    fill(broker, "q", [b"old"])
    (journal,) = (data_dir / "journal").iterdir()
    broker.restart("kill")
    deletion_at = journal.stat().st_size
    broker.channel().queue_delete("q")
    fill(broker, "q", [b"new"])
    broker.kill()
    flip_bit(journal, deletion_at + 40)

    output = repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"new"]
    assert bodies_in(broker, recovered_queue(output)) == [b"old"]


def test_a_recovered_queue_is_in_the_vhost_of_its_original():
    stored = [encode_record(QueueRecord(id_, "shop", "q", False, b"")) for id_ in (1, 2)]
    definitions = SurvivingDefinitions(stored, Report())
    definitions.inherit_vhost(3, 2)
    for queue_id, vhost in [(1, "shop"), (3, "shop"), (4, "/")]:
        definitions.add_recovered_queue(queue_id)
        assert definitions.queues[queue_id].vhost == vhost
