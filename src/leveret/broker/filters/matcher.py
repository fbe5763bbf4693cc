"""The filter of a search: ids, a routing key, headers, a part of the body, and SQL."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.filters.fields import MessageFields, PropertyName
from leveret.broker.filters.filter import Filter
from leveret.message.amqp10 import sections
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.amqp10.kept import has_sections
from leveret.message.lookup import text_property
from leveret.message.message import NO_ADDRESS, Message
from leveret.message.properties import CORRELATION_ID, MESSAGE_ID
from leveret.message.table import MalformedError

_NOTHING: Final = b""


@final
class SearchValue:
    """A value that a user has typed, with each type that it may have in a message."""

    def __init__(self, text: bytes, number: object, uuid: bytes, uuid_text: bytes) -> None:
        self.text = text
        self.number = number  # The bool, int or float that the text spells, or None.
        self.uuid = uuid  # The 16 bytes that it spells, if any, and their usual spelling.
        self.uuid_text = uuid_text

    def equals(self, value: object) -> bool:
        """Compare with a value of `MessageFields`."""
        if isinstance(value, bytes):
            if value == self.text:
                return True
            if not len(self.uuid):
                return False
            return value == self.uuid or value.removeprefix(b"urn:uuid:") == self.uuid_text
        if value is None or isinstance(value, bool) != isinstance(self.number, bool):
            return False
        return bool(value == self.number)

    def is_only_text(self) -> bool:
        return self.number is None and not len(self.uuid)


@final
class MessageMatcher(Filter):
    """Matches the messages that meet all of its conditions.

    It cannot read a body that is in a file, and takes that to have the wanted part. `needle` is in
    the stored bytes of every other match, and `encoded_needle` in its AMQP 1.0 encoding. So most
    messages can be passed over without being decoded.
    """

    def __init__(
        self,
        *,
        message_id: SearchValue | None,
        correlation_id: SearchValue | None,
        routing_key: bytes | None,
        headers: list[tuple[PropertyName, SearchValue]],
        body: bytes,
        sql: Filter | None,
    ) -> None:
        steps: i64 = 0 if sql is None else sql.steps
        passes: i64 = 0 if sql is None else sql.passes
        super().__init__("", steps=steps, passes=passes + len(headers), reads_clock=False)
        self._message_id = message_id
        self._correlation_id = correlation_id
        self._routing_key = routing_key
        self._headers = headers
        self.body = body
        self.sql = sql
        self._fields = MessageFields()
        self._decoder: MessageDecoder | None = None
        ids = [wanted for wanted in (message_id, correlation_id) if wanted is not None]
        texts = [wanted.text for wanted in ids if wanted.is_only_text()]
        texts += [body, *[wanted.text for _, wanted in headers if wanted.is_only_text()]]
        # An `x-` header may be a standard field in AMQP 1.0, and so be stored without its name.
        names = [name.name for name, _ in headers if not name.may_be_annotation]
        self.encoded_needle = _longest(texts) or _longest(names)
        texts += [wanted.text for wanted in ids if not len(wanted.uuid)]
        texts += [wanted.uuid_text for wanted in ids if wanted.uuid_text in wanted.text]
        self.needle = _longest(texts) or routing_key or _longest([name.name for name, _ in headers])

    def needs_only_ids(self) -> bool:
        """Return whether a message's address and ids are all that it looks at."""
        return not self._headers and not len(self.body) and self.sql is None

    def matches(self, message: Message, wall_ms: i64) -> bool:
        key = self._routing_key
        if key is not None and message.address[2 + message.address[0] :] != key:
            return False
        self._fields.open_message(message)
        is_match = self._has_fields(message)
        self._fields.close()
        if not is_match or (message.file is None and self.body not in message.body):
            return False
        return self.sql is None or self.sql.matches(message, wall_ms)

    def matches_encoded(self, data: bytes, at: i64, end: i64, wall_ms: i64) -> bool:
        self._decoder = self._decoder or MessageDecoder(is_stored=True)
        try:
            return self.matches(self._decoder.decode(NO_ADDRESS, data, at, end), wall_ms)
        except MalformedError:
            return False

    def may_match_encoded(self, data: bytes, at: i64, end: i64, wall_ms: i64) -> bool:
        """Return False if the fields of an AMQP 1.0 message rule it out. It is not decoded."""
        fields, is_possible = self._fields, True
        if self._headers or self._message_id is not None or self._correlation_id is not None:
            fields.open_encoded(data, at, end)
            is_possible = self._has_encoded_fields()
            fields.close()
        return is_possible and (
            self.sql is None or self.sql.matches_encoded(data, at, end, wall_ms)
        )

    def _has_encoded_fields(self) -> bool:
        fields, wanted = self._fields, self._message_id
        if wanted is not None and not wanted.equals(fields.standard_field(sections.MESSAGE_ID)):
            return False
        wanted = self._correlation_id
        if wanted is not None and not wanted.equals(fields.standard_field(sections.CORRELATION_ID)):
            return False
        for name, value in self._headers:
            if not name.may_be_annotation and not value.equals(fields.application_property(name)):
                return False
        return True

    def _has_fields(self, message: Message) -> bool:
        wanted = self._message_id
        if wanted is not None and not self._has_id(
            message, wanted, MESSAGE_ID, sections.MESSAGE_ID
        ):
            return False
        wanted = self._correlation_id
        if wanted is not None and not self._has_id(
            message, wanted, CORRELATION_ID, sections.CORRELATION_ID
        ):
            return False
        for name, value in self._headers:
            if not value.equals(self._fields.application_property(name)):
                return False
        return True

    def _has_id(self, message: Message, wanted: SearchValue, number: i64, field: i64) -> bool:
        text = text_property(message.properties, number)
        if len(text):
            return wanted.equals(text)
        # Only AMQP 1.0 has ids that are binary, or too long for a property.
        return has_sections(message) and wanted.equals(self._fields.standard_field(field))


def _longest(texts: list[bytes]) -> bytes:
    return max(texts, key=len) if texts else _NOTHING
