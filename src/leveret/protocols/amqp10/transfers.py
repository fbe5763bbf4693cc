"""Reads and writes the performatives that messages need: transfer, disposition and flow.

A reader is reused for every frame. It is given a `FieldReader` that has just been opened, and a
number that the frame leaves out is `ABSENT`. A writer cuts its serial numbers to 32 bits.
"""

from typing import Final, final

from librt.strings import BytesWriter, write_i64_be
from mypy_extensions import i64

from leveret.message.amqp10 import codes
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import ABSENT, DecodeError, read_descriptor
from leveret.message.amqp10.writing import (
    begin_compound,
    end_compound,
    patch_u32,
    write_boolean,
    write_descriptor,
    write_null,
    write_uint,
)
from leveret.protocols.amqp10.frames import (
    AMQP_FRAME,
    DISPOSITION,
    FLOW,
    HEADER_BYTES,
    TRANSACTIONAL_STATE,
    TRANSFER,
    UINT_MAX,
    begin_frame,
)

ACCEPTED_STATE: Final = b"\x00\x53\x24\x45"
RELEASED_STATE: Final = b"\x00\x53\x26\x45"

# What `write_transfer` and `write_partial_transfer` write before the payload. Neither can write a
# handle above 0xFFFF.
TRANSFER_BYTES: Final = 32
PARTIAL_TRANSFER_BYTES: Final = 37

_TRANSFER_OF_5_FIELDS: Final = 0x005314C013057000  # Up to the first byte of the handle.
_TRANSFER_OF_10_FIELDS: Final = 0x005314C0180A7000
_TAG_OF_4_BYTES: Final = (0xA004 - 0x10000) << 48
# The place of the field `state`, from 1.
_TRANSFER_STATE_FIELD: Final = 8
_DISPOSITION_STATE_FIELD: Final = 5


def _required(number: i64, field: str) -> i64:
    if number == ABSENT:
        raise DecodeError(f"the field {field} is missing")
    return number


@final
class TransferFields:
    """The last transfer that was read."""

    def __init__(self) -> None:
        self.handle: i64 = 0
        self.delivery_id: i64 = ABSENT
        self.message_format: i64 = 0
        self.is_settled = False
        self.has_more = False
        self.rcv_settle_mode: i64 = ABSENT
        self.state_at: i64 = ABSENT  # Like `payload_at`, an offset in the bytes that were read.
        self.state_end: i64 = 0
        self.is_resumed = False
        self.is_aborted = False
        self.payload_at: i64 = 0

    def read(self, fields: FieldReader) -> None:
        self.payload_at = fields.end
        self.handle = _required(fields.unsigned(ABSENT, UINT_MAX), "'handle' of transfer")
        self.delivery_id = fields.unsigned(ABSENT, UINT_MAX)
        fields.next()  # The tag only matters to a link that is resumed.
        self.message_format = fields.unsigned(0, UINT_MAX)
        self.is_settled = fields.boolean(False)
        if fields.remaining:
            self.has_more = fields.boolean(False)
            self.rcv_settle_mode = fields.unsigned(ABSENT, 1)
            self.state_at = fields.next()
            self.state_end = fields.at
            self.is_resumed = fields.boolean(False)
            self.is_aborted = fields.boolean(False)
        else:
            self.has_more = self.is_resumed = self.is_aborted = False
            self.rcv_settle_mode = self.state_at = ABSENT


@final
class DispositionFields:
    """The last disposition that was read."""

    def __init__(self) -> None:
        self.is_from_receiver = False
        self.first: i64 = 0
        self.last: i64 = 0
        self.is_settled = False
        self.state: i64 = ABSENT  # Its descriptor.
        self.state_at: i64 = ABSENT
        self.state_end: i64 = 0

    def read(self, fields: FieldReader) -> None:
        self.is_from_receiver = fields.boolean(False)
        self.first = _required(fields.unsigned(ABSENT, UINT_MAX), "'first' of disposition")
        self.last = fields.unsigned(self.first, UINT_MAX)
        self.is_settled = fields.boolean(False)
        self.state = self.state_at = fields.next()
        self.state_end = fields.at
        if self.state_at != ABSENT:
            self.state = read_descriptor(fields.data, self.state_at)


@final
class FlowFields:
    """The state of a session, and of one of its links unless `handle` is `ABSENT`."""

    def __init__(self) -> None:
        self.next_incoming_id: i64 = ABSENT
        self.incoming_window: i64 = 0
        self.next_outgoing_id: i64 = 0
        self.outgoing_window: i64 = 0
        self.handle: i64 = ABSENT
        self.delivery_count: i64 = ABSENT
        self.link_credit: i64 = ABSENT
        self.available: i64 = ABSENT
        self.drain = False
        self.echo = False

    def read(self, fields: FieldReader) -> None:
        self.next_incoming_id = fields.unsigned(ABSENT, UINT_MAX)
        window = fields.unsigned(ABSENT, UINT_MAX)
        self.incoming_window = _required(window, "'incoming-window' of flow")
        self.next_outgoing_id = fields.unsigned(0, UINT_MAX)
        self.outgoing_window = fields.unsigned(0, UINT_MAX)
        self.handle = fields.unsigned(ABSENT, UINT_MAX)
        self.delivery_count = fields.unsigned(ABSENT, UINT_MAX)
        self.link_credit = fields.unsigned(ABSENT, UINT_MAX)
        self.available = fields.unsigned(ABSENT, UINT_MAX)
        self.drain = fields.boolean(False)
        self.echo = fields.boolean(False)

    def write(self, out: BytesWriter, channel: i64, properties: bytes = b"") -> None:
        """Write the frame. `properties` is an encoded map of a few bytes, or else empty."""
        frame_at = i64(len(out))
        begin_frame(out, AMQP_FRAME, channel, 0)
        write_descriptor(out, FLOW)
        list_at = begin_compound(out, codes.LIST8)
        _write_number(out, self.next_incoming_id)
        _write_number(out, self.incoming_window)
        _write_number(out, self.next_outgoing_id)
        _write_number(out, self.outgoing_window)
        count: i64 = 4
        if self.handle != ABSENT or self.echo:
            _write_number(out, self.handle)
            _write_number(out, self.delivery_count)
            _write_number(out, self.link_credit)
            _write_number(out, self.available)
            write_boolean(out, self.drain)
            write_boolean(out, self.echo)
            count = 10
            if len(properties):
                out.write(properties)
                count = 11
        end_compound(out, list_at, count)
        end_frame(out, frame_at)


def transaction_named_by(data: bytes, at: i64, end: i64) -> bytes | None:
    """Return the id of the transaction that the frame body `data[at:end]` is for, if any."""
    fields = FieldReader()
    try:
        kind = fields.open(data, at, end)
        if kind != TRANSFER and kind != DISPOSITION:
            return None
        state_at: i64 = ABSENT
        for _ in range(_TRANSFER_STATE_FIELD if kind == TRANSFER else _DISPOSITION_STATE_FIELD):
            state_at = fields.next()
    except DecodeError:
        return None
    return None if state_at == ABSENT else transaction_in(data, state_at, end)


def transaction_in(data: bytes, at: i64, end: i64) -> bytes | None:
    """Return the id of the transaction that the delivery state at `at` names, if any."""
    fields = FieldReader()
    try:
        return fields.content() if fields.open(data, at, end) == TRANSACTIONAL_STATE else None
    except DecodeError:
        return None


def _write_number(out: BytesWriter, number: i64) -> None:
    if number == ABSENT:
        write_null(out)
    else:
        write_uint(out, number & UINT_MAX)


def end_frame(out: BytesWriter, frame_at: i64) -> None:
    """Fill in the size of the frame that began at that offset."""
    patch_u32(out, frame_at, i64(len(out)) - frame_at)


def write_transfer(
    out: BytesWriter, channel: i64, handle: i64, delivery_id: i64, is_settled: bool, size: i64
) -> None:
    """Begin the frame of a whole message of `size` bytes. Its tag is its delivery id."""
    begin_frame(out, AMQP_FRAME, channel, TRANSFER_BYTES - HEADER_BYTES + size)
    write_i64_be(out, _TRANSFER_OF_5_FIELDS)
    _write_delivery(out, handle, delivery_id & UINT_MAX, is_settled)


def write_partial_transfer(
    out: BytesWriter,
    channel: i64,
    handle: i64,
    delivery_id: i64,
    is_settled: bool,
    size: i64,
    *,
    has_more: bool,
    is_aborted: bool = False,
) -> None:
    """Begin one of several frames of a message, for `size` bytes of it."""
    begin_frame(out, AMQP_FRAME, channel, PARTIAL_TRANSFER_BYTES - HEADER_BYTES + size)
    write_i64_be(out, _TRANSFER_OF_10_FIELDS)
    _write_delivery(out, handle, delivery_id & UINT_MAX, is_settled)
    write_boolean(out, has_more)
    write_null(out)
    write_null(out)
    write_boolean(out, False)
    write_boolean(out, is_aborted)


def _write_delivery(out: BytesWriter, handle: i64, delivery_id: i64, is_settled: bool) -> None:
    """Write the rest of the handle, the delivery id, the tag, the format and `settled`."""
    settled: i64 = codes.FALSE
    if is_settled:
        settled = codes.TRUE
    write_i64_be(out, handle << 40 | codes.UINT << 32 | delivery_id)
    write_i64_be(out, _TAG_OF_4_BYTES | delivery_id << 16 | codes.UINT0 << 8 | settled)


def write_disposition(
    out: BytesWriter,
    channel: i64,
    is_from_receiver: bool,
    first: i64,
    last: i64,
    is_settled: bool,
    state: bytes,
) -> None:
    """Write the frame that gives a range of deliveries an encoded state."""
    frame_at = i64(len(out))
    begin_frame(out, AMQP_FRAME, channel, 0)
    write_descriptor(out, DISPOSITION)
    code: i64 = codes.LIST32
    if len(state) < 200:
        code = codes.LIST8
    list_at = begin_compound(out, code)
    write_boolean(out, is_from_receiver)
    write_uint(out, first & UINT_MAX)
    write_uint(out, last & UINT_MAX)
    write_boolean(out, is_settled)
    out.write(state)
    end_compound(out, list_at, 5)
    end_frame(out, frame_at)
