"""Definitions as they are stored. Arguments stay the field table that arrived."""

from typing import Final

import msgspec


class QueueRecord(msgspec.Struct, frozen=True, tag="queue"):
    id: int
    vhost: str
    name: str
    auto_delete: bool
    arguments: bytes


class ExchangeRecord(msgspec.Struct, frozen=True, tag="exchange"):
    id: int
    vhost: str
    name: str
    exchange_type: str
    auto_delete: bool
    internal: bool
    arguments: bytes


class BindingRecord(msgspec.Struct, frozen=True, tag="binding"):
    id: int
    vhost: str
    source: str
    destination: str
    to_queue: bool
    key: str
    arguments: bytes


Record = QueueRecord | ExchangeRecord | BindingRecord


def encode_record(record: Record) -> bytes:
    return msgspec.msgpack.encode(record)


_DECODER: Final = msgspec.msgpack.Decoder(Record)


def decode_record(data: bytes) -> Record:
    record: Record = _DECODER.decode(data)
    return record
