"""What the broker tells clients and operators about shutdowns and likely mistakes."""

from contextlib import closing

import pika
import pytest

from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only


def test_a_shutdown_tells_clients_why_they_are_closed(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker, closing(Wire(broker.url)) as wire:
        wire.handshake().open_channel()
        broker.stop()
        close = wire.read_close()
    assert (close.code, close.text.partition(" - ")[0]) == (320, "CONNECTION_FORCED")


def test_the_log_names_the_argument_that_a_misspelling_probably_meant(tmp_path):
    with (
        BrokerProcess(tmp_path / "data") as broker,
        pika.BlockingConnection(pika.URLParameters(broker.url)) as connection,
    ):
        channel = connection.channel()
        channel.queue_declare("orders", arguments={"x-message-tll": 1000})
        channel.exchange_declare("shop", arguments={"altermate-exchange": "spare"})
        assert wait_until(lambda: "x-message-ttl" in broker.log())
        assert wait_until(lambda: "alternate-exchange" in broker.log())
