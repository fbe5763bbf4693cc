"""Builds the 0-9-1 header table of an AMQP 1.0 message."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.amqp10 import codes, names
from leveret.message.amqp10.deaths import deaths_header
from leveret.message.amqp10.field_values import write_field, write_long_field
from leveret.message.amqp10.names import is_annotation, is_at
from leveret.message.amqp10.reading import (
    ABSENT,
    content_end,
    content_start,
    first_item,
    has_content,
    is_integer,
    read_integer,
    skip,
)
from leveret.message.amqp10.writing import write_slice
from leveret.message.message import DEATHS, DELIVER_AFTER, DELIVER_AT
from leveret.message.properties import SHORT_BYTES_MAX

# The properties must fit in a 0-9-1 frame, so a header that would pass this size is left out.
_TABLE_BYTES_MAX: Final = 88 << 10
# A short `x-` header may ask for a delay or name a group, so some room is kept for such.
_SHORT_BYTES: Final = 1 << 10
_SPARE_BYTES: Final = 6 << 10


@final
class HeaderTable:
    """Writes headers from checked sections. Of two `x-` headers with one name, the first stays."""

    def __init__(self, out: BytesWriter, is_stored: bool) -> None:
        self._out = out
        self._is_stored = is_stored
        self._taken: set[bytes] = set()
        self.has_annotations = False  # Some header would be an annotation on the way back.
        # The annotations to keep, as the items of a map.
        self.kept = BytesWriter()
        self.kept_count: i64 = 0
        # The offsets of annotations' values that make no header.
        self.exchange_at: i64 = ABSENT
        self.routing_key_at: i64 = ABSENT
        self.type_at: i64 = ABSENT
        self.basic_properties_at: i64 = ABSENT
        self.data_sections_at: i64 = ABSENT

    def reset(self) -> None:
        if self.has_annotations:
            self._taken.clear()
            self.has_annotations = False
        self.kept.truncate(0)
        self.kept_count = 0
        self.exchange_at = self.routing_key_at = self.type_at = ABSENT
        self.basic_properties_at = self.data_sections_at = ABSENT

    def add_application_properties(self, data: bytes, map_at: i64) -> None:
        out, at, end = self._out, first_item(data, map_at), content_end(data, map_at)
        while at < end:
            value_at = skip(data, at, end)
            stop = skip(data, value_at, end)
            name_at = _name_offset(data, at, value_at)
            # In 1.0, CC and BCC are a publisher's own properties, and route nothing.
            if name_at == ABSENT or _is_cc_or_bcc(data, name_at):
                pass
            elif not is_annotation(data, name_at):
                start = i64(len(out))
                write_slice(out, data, name_at, value_at)
                if not write_field(out, data, value_at, stop) or len(out) > _TABLE_BYTES_MAX:
                    out.truncate(start)
            else:
                self._add_named(data[name_at:value_at], data, value_at, stop)
            at = stop

    def add_annotations(self, data: bytes, map_at: i64) -> None:
        at, end = first_item(data, map_at), content_end(data, map_at)
        while at < end:
            value_at = skip(data, at, end)
            stop = skip(data, value_at, end)
            name_at = _name_offset(data, at, value_at)
            if name_at == ABSENT or self._add_annotation(data, name_at, value_at, stop):
                write_slice(self.kept, data, at, stop)
                self.kept_count += 2
            at = stop

    def add(self, name: bytes, data: bytes, at: i64) -> None:
        """Add an `x-` header with the 1.0 value at `at`, unless that is `ABSENT`."""
        if at != ABSENT:
            start = self._begin(name)
            if start != ABSENT:
                self._end(start, write_field(self._out, data, at, skip(data, at, len(data))))

    def add_encoded(self, name: bytes, value: bytes) -> None:
        start = self._begin(name)
        if start != ABSENT:
            self._out.write(value)
            self._end(start, True)

    def _add_annotation(self, data: bytes, name_at: i64, at: i64, end: i64) -> bool:
        """Convert an annotation, and return whether a 1.0 consumer is to get it as it is."""
        if is_at(data, name_at, names.EXCHANGE):
            self.exchange_at = at
            return False
        if is_at(data, name_at, names.ROUTING_KEY):
            self.routing_key_at = at
            return False
        if is_at(data, name_at, names.BASIC_PROPERTIES):
            self.basic_properties_at = at
            return False
        if is_at(data, name_at, names.DATA_SECTIONS):
            self.data_sections_at = at
            return False
        if is_at(data, name_at, names.BASIC_TYPE):
            self.type_at = at
        elif is_at(data, name_at, names.CC_ANNOTATION):
            self.add(names.CC, data, at)
        elif is_at(data, name_at, names.RECEIVED_TIME):
            self._add_milliseconds(names.TIMESTAMP_IN_MS, data, at)
        elif is_at(data, name_at, names.DEATHS_ANNOTATION):
            value = BytesWriter()
            write_field(value, data, at, end)
            if value[0] == ord("A"):
                self.add_encoded(DEATHS, deaths_header(value.getvalue()))
        elif is_annotation(data, name_at) and data[name_at + 1] == ord("x"):
            self._add_named(data[name_at:at], data, at, end)
        return True

    def _add_named(self, name: bytes, data: bytes, at: i64, end: i64) -> None:
        if not self._is_stored:  # In a stream, a message is past any delay.
            if is_at(name, 0, names.DELIVERY_TIME) or is_at(name, 0, DELIVER_AT):
                self._add_milliseconds(DELIVER_AT, data, at)
                return
            if is_at(name, 0, names.DELIVERY_DELAY):
                self._add_milliseconds(DELIVER_AFTER, data, at)
                return
        start = self._begin(name)
        if start != ABSENT:
            self._end(start, write_field(self._out, data, at, end))

    def _add_milliseconds(self, name: bytes, data: bytes, at: i64) -> None:
        """Add a time as a number, since a table's timestamp has only seconds."""
        if data[at] != codes.TIMESTAMP and not is_integer(data[at]):
            self.add(name, data, at)
            return
        start = self._begin(name)
        if start != ABSENT:
            write_long_field(self._out, read_integer(data, at))
            self._end(start, True)

    def _begin(self, name: bytes) -> i64:
        if name in self._taken:
            return ABSENT
        self._taken.add(name)
        self.has_annotations = True
        start = i64(len(self._out))
        self._out.write(name)
        return start

    def _end(self, start: i64, has_value: bool) -> None:
        end = i64(len(self._out))
        if end - start <= _SHORT_BYTES:
            end -= _SPARE_BYTES
        if not has_value or end > _TABLE_BYTES_MAX:
            self._out.truncate(start)


def _name_offset(data: bytes, at: i64, end: i64) -> i64:
    """Return where a map's key can be read as a short string, or `ABSENT`."""
    if not has_content(data[at]) or end - content_start(data, at) > SHORT_BYTES_MAX:
        return ABSENT
    return content_start(data, at) - 1


def _is_cc_or_bcc(data: bytes, at: i64) -> bool:
    return data[at] <= 3 and (is_at(data, at, names.CC) or is_at(data, at, names.BCC))
