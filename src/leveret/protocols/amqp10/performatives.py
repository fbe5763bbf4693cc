"""The bodies of AMQP 1.0's frames, and the types of their fields, by the specification's names.

These serve what happens once for a connection or a link. `transfers` reads and writes the frames
that each message needs, without making an object.
"""

from typing import Final

from leveret.protocols.amqp10.composites import (
    Fields,
    Name,
    Names,
    UByte,
    UInt,
    ULong,
    UShort,
    composite,
)
from leveret.protocols.amqp10.composites import decode as decode
from leveret.protocols.amqp10.composites import encode as encode
from leveret.protocols.amqp10.frames import AMQP_FRAME, SASL_FRAME, UINT_MAX, frame_of

# The roles of a link's ends.
SENDER: Final = False
RECEIVER: Final = True
# The settle modes of a sender, and then those of a receiver.
UNSETTLED: Final = 0
SETTLED: Final = 1
MIXED: Final = 2
FIRST: Final = 0
SECOND: Final = 1
# The codes of `SaslOutcome`.
SASL_OK: Final = 0
SASL_AUTH: Final = 1


@composite(0x1D)
class Error:
    condition: Name
    description: str | None = None
    info: Fields | None = None


# Delivery states (part 3, section 3.4, and part 4, section 4.5)


@composite(0x23)
class Received:
    section_number: UInt = 0
    section_offset: ULong = 0


@composite(0x24)
class Accepted:
    pass


@composite(0x25)
class Rejected:
    error: Error | None = None


@composite(0x26)
class Released:
    pass


@composite(0x27)
class Modified:
    delivery_failed: bool = False
    undeliverable_here: bool = False
    message_annotations: object = None


Outcome = Accepted | Rejected | Released | Modified


@composite(0x31)
class Declare:
    global_id: object = None


@composite(0x32)
class Discharge:
    txn_id: bytes
    fail: bool = False


@composite(0x33)
class Declared:
    txn_id: bytes


@composite(0x34)
class TransactionalState:
    txn_id: bytes
    outcome: Outcome | None = None


DeliveryState = Received | Outcome | Declared | TransactionalState

# Termini (part 3, section 3.5)


@composite(0x28)
class Source:
    address: str | None = None
    durable: UInt = 0
    expiry_policy: Name = "session-end"
    timeout: UInt = 0
    dynamic: bool = False
    dynamic_node_properties: Fields | None = None
    distribution_mode: Name | None = None
    filter: Fields | None = None
    default_outcome: Outcome | None = None
    outcomes: Names = ()
    capabilities: Names = ()


@composite(0x29)
class Target:
    address: str | None = None
    durable: UInt = 0
    expiry_policy: Name = "session-end"
    timeout: UInt = 0
    dynamic: bool = False
    dynamic_node_properties: Fields | None = None
    capabilities: Names = ()


@composite(0x30)
class Coordinator:
    capabilities: Names = ()


# Performatives (part 2, section 2.7)


@composite(0x10)
class Open:
    container_id: str
    hostname: str | None = None
    max_frame_size: UInt = UINT_MAX
    channel_max: UShort = 0xFFFF
    idle_time_out: UInt | None = None
    outgoing_locales: Names = ()
    incoming_locales: Names = ()
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Fields | None = None


@composite(0x11)
class Begin:
    remote_channel: UShort | None
    next_outgoing_id: UInt
    incoming_window: UInt
    outgoing_window: UInt
    handle_max: UInt = UINT_MAX
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Fields | None = None


@composite(0x12)
class Attach:
    name: str
    handle: UInt
    role: bool
    snd_settle_mode: UByte = MIXED
    rcv_settle_mode: UByte = FIRST
    source: Source | None = None
    target: Target | Coordinator | None = None
    unsettled: object = None
    incomplete_unsettled: bool = False
    initial_delivery_count: UInt | None = None
    max_message_size: ULong | None = None
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Fields | None = None


@composite(0x13)
class Flow:
    next_incoming_id: UInt | None
    incoming_window: UInt
    next_outgoing_id: UInt
    outgoing_window: UInt
    handle: UInt | None = None
    delivery_count: UInt | None = None
    link_credit: UInt | None = None
    available: UInt | None = None
    drain: bool = False
    echo: bool = False
    properties: Fields | None = None


@composite(0x14)
class Transfer:
    handle: UInt
    delivery_id: UInt | None = None
    delivery_tag: bytes | None = None
    message_format: UInt | None = None
    settled: bool | None = None
    more: bool = False
    rcv_settle_mode: UByte | None = None
    state: DeliveryState | None = None
    resume: bool = False
    aborted: bool = False
    batchable: bool = False


@composite(0x15)
class Disposition:
    role: bool
    first: UInt
    last: UInt | None = None
    settled: bool = False
    state: DeliveryState | None = None
    batchable: bool = False


@composite(0x16)
class Detach:
    handle: UInt
    closed: bool = False
    error: Error | None = None


@composite(0x17)
class End:
    error: Error | None = None


@composite(0x18)
class Close:
    error: Error | None = None


# SASL (part 5, section 5.3.3)


@composite(0x40)
class SaslMechanisms:
    sasl_server_mechanisms: Names


@composite(0x41)
class SaslInit:
    mechanism: Name
    initial_response: bytes | None = None
    hostname: str | None = None


@composite(0x42)
class SaslChallenge:
    challenge: bytes


@composite(0x43)
class SaslResponse:
    response: bytes


@composite(0x44)
class SaslOutcome:
    code: UByte
    additional_data: bytes | None = None


_SASL_BODIES: Final = (SaslMechanisms, SaslInit, SaslChallenge, SaslResponse, SaslOutcome)


def frame(channel: int, performative: object, payload: bytes = b"") -> bytes:
    """Return the whole frame for a performative, or for a body of SASL."""
    kind = SASL_FRAME if isinstance(performative, _SASL_BODIES) else AMQP_FRAME
    return frame_of(kind, channel, encode(performative) + payload)
