"""The keys that identify the stream protocol's commands."""

from typing import Final

DECLARE_PUBLISHER: Final = 1
PUBLISH: Final = 2
PUBLISH_CONFIRM: Final = 3
PUBLISH_ERROR: Final = 4
QUERY_PUBLISHER_SEQUENCE: Final = 5
DELETE_PUBLISHER: Final = 6
SUBSCRIBE: Final = 7
DELIVER: Final = 8
CREDIT: Final = 9
STORE_OFFSET: Final = 10
QUERY_OFFSET: Final = 11
UNSUBSCRIBE: Final = 12
CREATE: Final = 13
DELETE: Final = 14
METADATA: Final = 15
METADATA_UPDATE: Final = 16
PEER_PROPERTIES: Final = 17
SASL_HANDSHAKE: Final = 18
SASL_AUTHENTICATE: Final = 19
TUNE: Final = 20
OPEN: Final = 21
CLOSE: Final = 22
HEARTBEAT: Final = 23
ROUTE: Final = 24
PARTITIONS: Final = 25
CONSUMER_UPDATE: Final = 26
EXCHANGE_COMMAND_VERSIONS: Final = 27
STREAM_STATS: Final = 28
CREATE_SUPER_STREAM: Final = 29
DELETE_SUPER_STREAM: Final = 30
RESOLVE_OFFSET_SPEC: Final = 31

RESPONSE: Final = 0x8000  # Set in the key of a response.
