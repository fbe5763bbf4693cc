"""AMQP 1.0's format codes (part 1, section 1.6) and the descriptors of its composite types."""

from typing import Final

DESCRIBED: Final = 0x00
NULL: Final = 0x40
TRUE: Final = 0x41
FALSE: Final = 0x42
UINT0: Final = 0x43
ULONG0: Final = 0x44
LIST0: Final = 0x45
UBYTE: Final = 0x50
BYTE: Final = 0x51
SMALL_UINT: Final = 0x52
SMALL_ULONG: Final = 0x53
SMALL_INT: Final = 0x54
SMALL_LONG: Final = 0x55
BOOLEAN: Final = 0x56
USHORT: Final = 0x60
SHORT: Final = 0x61
UINT: Final = 0x70
INT: Final = 0x71
FLOAT: Final = 0x72
CHAR: Final = 0x73
DECIMAL32: Final = 0x74
ULONG: Final = 0x80
LONG: Final = 0x81
DOUBLE: Final = 0x82
TIMESTAMP: Final = 0x83
DECIMAL64: Final = 0x84
DECIMAL128: Final = 0x94
UUID: Final = 0x98
BINARY8: Final = 0xA0
STRING8: Final = 0xA1
SYMBOL8: Final = 0xA3
BINARY32: Final = 0xB0
STRING32: Final = 0xB1
SYMBOL32: Final = 0xB3
LIST8: Final = 0xC0
MAP8: Final = 0xC1
LIST32: Final = 0xD0
MAP32: Final = 0xD1
ARRAY8: Final = 0xE0
ARRAY32: Final = 0xF0
WIDE: Final = 0x10  # Added to the code of a type with a 1-byte size, gives that with a 4-byte one.

# The descriptors of a message's sections, in the order in which they must come.
HEADER: Final = 0x70
DELIVERY_ANNOTATIONS: Final = 0x71
MESSAGE_ANNOTATIONS: Final = 0x72
PROPERTIES: Final = 0x73
APPLICATION_PROPERTIES: Final = 0x74
DATA: Final = 0x75
AMQP_SEQUENCE: Final = 0x76
AMQP_VALUE: Final = 0x77
FOOTER: Final = 0x78

UNKNOWN_DESCRIPTOR: Final = -1

# A peer may write any descriptor as a symbol. Each run of names here has consecutive codes.
_RUNS: Final = {
    0x10: "open:list begin:list attach:list flow:list transfer:list disposition:list detach:list"
    " end:list close:list",
    0x1D: "error:list",
    0x23: "received:list accepted:list rejected:list released:list modified:list source:list"
    " target:list",
    0x2B: "delete-on-close:list delete-on-no-links:list delete-on-no-messages:list"
    " delete-on-no-links-or-messages:list",
    0x30: "coordinator:list declare:list discharge:list declared:list transactional-state:list",
    0x40: "sasl-mechanisms:list sasl-init:list sasl-challenge:list sasl-response:list"
    " sasl-outcome:list",
    0x70: "header:list delivery-annotations:map message-annotations:map properties:list"
    " application-properties:map data:binary amqp-sequence:list amqp-value:* footer:map",
    0x120: "sql-filter",
    0x173: "properties-filter application-properties-filter",
}
DESCRIPTOR_CODES: Final = {
    f"amqp:{name}".encode(): first + index
    for first, names in _RUNS.items()
    for index, name in enumerate(names.split())
}
