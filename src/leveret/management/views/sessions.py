"""The JSON shapes of an AMQP 1.0 connection's sessions and links, as RabbitMQ has them."""

from typing import Any

from msgspec import Struct


class LinkFilter(Struct):
    name: str
    descriptor: str | int
    value: Any


class IncomingLink(Struct, kw_only=True):
    """A link on which the client sends."""

    handle: int
    link_name: str
    snd_settle_mode: str
    target_address: str | None
    max_message_size: int
    delivery_count: int
    credit: int
    unconfirmed_messages: int


class OutgoingLink(Struct, kw_only=True):
    """A link on which the client receives."""

    handle: int
    link_name: str
    source_address: str
    queue_name: str
    send_settled: bool
    max_message_size: int | str
    filter: list[LinkFilter]
    delivery_count: int
    credit: int
    consumer_timeout: bool


class AmqpSession(Struct, kw_only=True):
    channel_number: int
    handle_max: int
    next_incoming_id: int
    incoming_window: int
    next_outgoing_id: int
    remote_incoming_window: int
    remote_outgoing_window: int
    outgoing_unsettled_deliveries: int
    incoming_links: list[IncomingLink]
    outgoing_links: list[OutgoingLink]
