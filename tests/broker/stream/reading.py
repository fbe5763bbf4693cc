"""Consuming from a stream with pika."""

from tests.support.messaging import Inbox, round_trip

STREAM = {"x-queue-type": "stream"}
TRACKING = {"x-stream-automatic-offset-tracking": True}
SINGLE_ACTIVE = {"x-single-active-consumer": True, "x-stream-consumer-name": "billing"}


class Reader(Inbox):
    def __init__(self, channel, stream, start=None, arguments=None, prefetch=1000, **options):
        channel.basic_qos(prefetch_count=prefetch)
        offset = {} if start is None else {"x-stream-offset": start}
        super().__init__(channel, stream, arguments=offset | (arguments or {}), **options)

    def offsets(self, count):
        """Wait for that many messages, and return the offsets of all that have come."""
        return [message.headers["x-stream-offset"] for message in self.wait_for(count)]

    def ack(self, *indexes):
        for index in indexes:
            self.channel.basic_ack(self.messages[index].tag)
        round_trip(self.channel)

    def close(self):
        self.channel.connection.close()
