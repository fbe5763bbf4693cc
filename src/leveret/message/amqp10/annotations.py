"""Writes the message annotations of a delivery, from its address and its 0-9-1 headers."""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be
from mypy_extensions import i64

from leveret.message.amqp10 import codes, kept, names
from leveret.message.amqp10.deaths import deaths_annotation
from leveret.message.amqp10.field_values import write_short_text, write_text, write_value
from leveret.message.amqp10.from_properties import BasicProperties
from leveret.message.amqp10.kept import KeptSections
from leveret.message.amqp10.names import is_annotation, is_at
from leveret.message.amqp10.reading import ABSENT, content, has_content, skip
from leveret.message.amqp10.sections import Sections
from leveret.message.amqp10.to_properties import PropertyConverter
from leveret.message.amqp10.writing import (
    begin_compound,
    end_compound,
    write_binary,
    write_byte,
    write_descriptor,
    write_slice,
    write_timestamp,
)
from leveret.message.message import DEATHS
from leveret.message.table import join_table, skip_value, split_table, to_bytes

# The headers that have another name as annotations.
_RENAMED: Final = {
    b"CC": names.CC_ANNOTATION[1:],
    b"x-death": names.DEATHS_ANNOTATION[1:],
    b"timestamp_in_ms": names.RECEIVED_TIME[1:],
}
# No header may pass for one of these.
_RESERVED: Final = (
    names.EXCHANGE,
    names.ROUTING_KEY,
    names.BASIC_TYPE,
    names.BASIC_PROPERTIES,
    names.DATA_SECTIONS,
    names.CC_ANNOTATION,
    names.DEATHS_ANNOTATION,
    names.RECEIVED_TIME,
)
_RESERVED_LENGTHS: Final = bytes(any(name[0] == n for name in _RESERVED) for n in range(256))


@final
class AnnotationWriter:
    """Collects the annotations of one message at a time."""

    def __init__(self, properties: BasicProperties) -> None:
        self._properties = properties
        self._items = BytesWriter()
        self._count: i64 = 0
        self._address = self._address_items = b""
        # What the headers have said.
        self.has_deaths = False
        self.is_utf8 = False

    def reset(self) -> None:
        self._items.truncate(0)
        self._count = 0
        self.has_deaths = self.is_utf8 = False

    def write_section(self, out: BytesWriter, address: bytes) -> None:
        if address != self._address:
            self._address, self._address_items = address, _address_items(address)
        write_descriptor(out, codes.MESSAGE_ANNOTATIONS)
        is_small = len(self._address_items) + len(self._items) < 0xFF
        start = begin_compound(out, codes.MAP8 if is_small else codes.MAP32)
        out.write(self._address_items)
        if self._count:
            out.write(self._items.getvalue())
        end_compound(out, start, 4 + self._count)

    def add_type(self) -> None:
        properties = self._properties
        at = properties.type_at
        if at != ABSENT:
            self._add_key(names.BASIC_TYPE)
            write_text(self._items, properties.data, at + 1, at + 1 + properties.data[at])

    def add_binary(self, name: bytes, value: bytes) -> None:
        self._add_key(name)
        write_binary(self._items, value)

    def add_headers(self) -> None:
        """Add the headers of a message that was not published in 1.0."""
        properties = self._properties
        self._add_table(properties.data, properties.table_at, properties.table_end, True)

    def add_kept(self, hidden: bytes, sections: KeptSections) -> None:
        """Add a 1.0 publisher's annotations, and the headers that the broker has set since."""
        properties = self._properties
        data, at, end = properties.data, properties.table_at, properties.table_end
        if sections.flags & kept.HAS_CHECKSUM:
            added_at = at + sections.table_bytes
            if added_at > end or kept.checksum(data, at, added_at) != sections.table_checksum:
                self._add_changed(hidden, sections, data[at:end])
                return
            at = added_at
        write_slice(self._items, hidden, sections.annotations_at, sections.annotations_end)
        self._count += sections.annotations_count
        self._add_table(data, at, end, False)

    def _add_changed(self, hidden: bytes, sections: KeptSections, table: bytes) -> None:
        """Convert the message again, to see which headers differ from those that it came with."""
        before, now = split_table(_original_table(hidden, sections)), split_table(table)
        changed = {name: value for name, value in now.items() if before.get(name) != value}
        replaced = [to_bytes(name) for name in changed]
        if "CC" not in now:  # Dead-lettering with a routing key removes it.
            replaced.append(b"CC")
        dropped = {_RENAMED.get(name, name) for name in replaced}
        at, end = sections.annotations_at, sections.annotations_end
        while at < end:
            stop = skip(hidden, skip(hidden, at, end), end)
            if not has_content(hidden[at]) or content(hidden, at) not in dropped:
                write_slice(self._items, hidden, at, stop)
                self._count += 2
            at = stop
        table = join_table(changed)
        self._add_table(table, 0, len(table), False)

    def _add_table(self, data: bytes, at: i64, end: i64, is_converted: bool) -> None:
        while at < end:
            value_at = at + 1 + data[at]
            stop = skip_value(data, value_at, end, 1)
            if (
                is_annotation(data, at)
                and not (is_converted and self._properties.take_header(at, value_at))
                and not self._add_header(data, at, value_at, stop)
            ):
                self._properties.is_exact = False
            at = stop

    def _add_header(self, data: bytes, name_at: i64, at: i64, end: i64) -> bool:
        """Add a header, or leave it out. Return whether it would convert back exactly."""
        items = self._items
        letter: i64 = data[at]
        if is_at(data, name_at, names.CC):
            self._add_key(names.CC_ANNOTATION)
        elif is_at(data, name_at, DEATHS) and letter == ord("A"):
            self.has_deaths = True
            self._add_key(names.DEATHS_ANNOTATION)
            items.write(deaths_annotation(data[at:end]))
            return False
        elif is_at(data, name_at, names.TIMESTAMP_IN_MS):
            self._add_key(names.RECEIVED_TIME)
            if letter == ord("l"):
                write_timestamp(items, read_i64_be(data, at + 1))
            else:
                write_value(items, data, at, end, 0)
            return letter == ord("l")
        elif data[name_at] >= len(names.MQTT_PREFIX) and is_at(
            data, name_at + 1, names.MQTT_PREFIX
        ):
            if is_at(data, name_at, names.IS_UTF8):
                self.is_utf8 = letter == ord("t") and data[at + 1] != 0
            return False
        elif _RESERVED_LENGTHS[data[name_at]] and data[name_at:at] in _RESERVED:
            return False
        elif write_short_text(items, codes.SYMBOL8, data, name_at):
            self._count += 2
        else:
            return False
        return write_value(items, data, at, end, 0)

    def _add_key(self, name: bytes) -> None:
        write_byte(self._items, codes.SYMBOL8)
        self._items.write(name)
        self._count += 2


def _address_items(address: bytes) -> bytes:
    out = BytesWriter()
    key_at: i64 = 1 + address[0]
    write_byte(out, codes.SYMBOL8)
    out.write(names.EXCHANGE)
    write_text(out, address, 1, key_at)
    write_byte(out, codes.SYMBOL8)
    out.write(names.ROUTING_KEY)
    write_text(out, address, key_at + 1, len(address))
    return out.getvalue()


def _original_table(hidden: bytes, parts: KeptSections) -> bytes:
    """Return the header table that a 1.0 message was given when it was published."""
    out = BytesWriter()
    write_descriptor(out, codes.MESSAGE_ANNOTATIONS)
    start = begin_compound(out, codes.MAP32)
    write_slice(out, hidden, parts.annotations_at, parts.annotations_end)
    end_compound(out, start, parts.annotations_count)
    write_slice(out, hidden, parts.bare_at, len(hidden))
    out.write(bytes(parts.flags & kept.SIZE_WIDTH))  # An empty payload.
    sections, converter = Sections(), PropertyConverter(False)
    sections.load(out.getvalue(), 0, len(out))
    return converter.convert(sections, False)[converter.table_at : converter.table_end]
