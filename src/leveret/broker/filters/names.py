"""What the names in a SQL filter or a JMS selector stand for."""

from contextlib import suppress
from typing import Final

from leveret.broker.filters.expression import (
    ApplicationProperty,
    Constant,
    DeliveryMode,
    Expression,
    StandardField,
)
from leveret.broker.filters.fields import IN_HEADER
from leveret.broker.filters.lexer import QUOTED_NAME, Dialect, Token, bytes_of, invalid_filter
from leveret.message.amqp10 import sections
from leveret.message.table import to_bytes

PROPERTIES: Final = {
    "message_id": sections.MESSAGE_ID,
    "user_id": sections.USER_ID,
    "to": sections.TO,
    "subject": sections.SUBJECT,
    "reply_to": sections.REPLY_TO,
    "correlation_id": sections.CORRELATION_ID,
    "content_type": sections.CONTENT_TYPE,
    "content_encoding": sections.CONTENT_ENCODING,
    "absolute_expiry_time": sections.ABSOLUTE_EXPIRY_TIME,
    "creation_time": sections.CREATION_TIME,
    "group_id": sections.GROUP_ID,
    "group_sequence": sections.GROUP_SEQUENCE,
    "reply_to_group_id": sections.REPLY_TO_GROUP_ID,
}
_HEADER: Final = {
    "durable": StandardField(IN_HEADER + sections.DURABLE, False),
    "priority": StandardField(IN_HEADER + sections.PRIORITY, 4),
}
_JMS_HEADERS: Final[dict[str, Expression]] = {
    "JMSCorrelationID": StandardField(sections.CORRELATION_ID),
    "JMSDeliveryMode": DeliveryMode(_HEADER["durable"]),
    "JMSDestination": StandardField(sections.TO),
    "JMSExpiration": StandardField(sections.ABSOLUTE_EXPIRY_TIME, 0),
    "JMSMessageID": StandardField(sections.MESSAGE_ID),
    "JMSPriority": _HEADER["priority"],
    "JMSReplyTo": StandardField(sections.REPLY_TO),
    "JMSTimestamp": StandardField(sections.CREATION_TIME, 0),
    "JMSType": StandardField(sections.SUBJECT),
    "JMSXGroupID": StandardField(sections.GROUP_ID),
    "JMSXGroupSeq": StandardField(sections.GROUP_SEQUENCE),
    "JMSXUserID": StandardField(sections.USER_ID),
}
# These describe a delivery. Read as properties, they would silently match nothing.
_JMS_UNSUPPORTED: Final = ("JMSDeliveryTime", "JMSRedelivered", "JMSXDeliveryCount")
_IDS: Final = (_JMS_HEADERS["JMSMessageID"], _JMS_HEADERS["JMSCorrelationID"])


def resolve(token: Token, dialect: Dialect) -> Expression:
    """Return the expression that reads a name's field."""
    name = str(token.value)
    section, dot, field = name.partition(".")
    if token.kind == QUOTED_NAME:
        return ApplicationProperty(bytes_of(token))
    found: Expression | None = None
    if dialect is Dialect.JMS:
        if section == "amqp" and dot:  # As Apache's selector filter names the fields.
            found = _HEADER.get(field) or _property(field)
        elif name not in _JMS_UNSUPPORTED:
            found = _JMS_HEADERS.get(name) or ApplicationProperty(bytes_of(token))
    elif not dot:
        found = ApplicationProperty(bytes_of(token))
    elif section in ("h", "header"):
        found = _HEADER.get(field)
    elif section in ("p", "properties"):
        found = _property(field)
    elif section in ("a", "application_properties") and field:
        found = ApplicationProperty(to_bytes(field))
    if found is None:
        raise invalid_filter(f"{token.description()} is no field that a filter can read", token.at)
    return found


def comparable_with(other: Expression, operand: Expression) -> Expression:
    """Return an operand, or the AMQP id that it spells if `other` is one of JMS's two ids.

    A JMS client shows an id that is not its own kind of string with a prefix that names its type.
    """
    if other not in _IDS or not isinstance(operand, Constant):
        return operand
    text = operand.value
    if not isinstance(text, bytes) or not text.startswith(b"ID:AMQP_"):
        return operand
    kind, _, content = text.removeprefix(b"ID:AMQP_").partition(b":")
    with suppress(ValueError):
        if kind in (b"NO_PREFIX", b"STRING"):
            return Constant(content)
        if kind in (b"UUID", b"BINARY"):
            return Constant(bytes.fromhex(content.decode().replace("-", "")))
        if kind == b"ULONG":
            return Constant(int(content))
    return operand


def _property(name: str) -> Expression | None:
    return StandardField(PROPERTIES[name]) if name in PROPERTIES else None
