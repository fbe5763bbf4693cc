"""Encodes an AMQP 1.0 publish once, and cuts it wherever one message differs from the next."""

from urllib.parse import quote

from librt.strings import BytesWriter

from leveret.client.perf.publisher import DELIVERY_ID, KEY, PRIORITY, QUEUE, Template
from leveret.client.perf.template import PLACEHOLDERS, TemplateBuilder, cut, placeholder_slots
from leveret.client.perf.topology import digits
from leveret.client.perf.tracker import STAMP_BYTES
from leveret.client.perf.workload import WorkloadError
from leveret.message.amqp10 import codes
from leveret.message.amqp10.encoder import MessageEncoder
from leveret.message.amqp10.sections import TO, Sections
from leveret.message.amqp10.types import Described, Symbol
from leveret.message.amqp10.values import decode_at, encode
from leveret.message.amqp10.writing import write_size
from leveret.message.message import NO_ADDRESS, Message
from leveret.protocols.amqp10 import performatives as amqp
from leveret.protocols.amqp10.frames import AMQP_FRAME, frame_of
from leveret.protocols.amqp10.transfers import write_partial_transfer, write_transfer

# Where a first frame has its delivery id, and its tag.
_ID_OFFSETS = (20, 26)
_OVERHEAD_BYTES = 64


def queue_address(name: str) -> str:
    return f"/queues/{quote(name, safe='')}"


class Amqp10TemplateBuilder(TemplateBuilder):
    """Builds the template of each link. One whose messages differ in their route is anonymous."""

    def target(self, queues: range) -> str | None:
        """Return the address for the link, or None if each message has its own."""
        is_fixed = len(queues) == 1 and self.workload.keys == 1
        return self._address(digits(queues[0]), digits(0)) if is_fixed else None

    def build_transfer(self, frame_bytes_max: int, queues: range) -> tuple[Template, int]:
        """Return the template, and how many frames a message takes."""
        workload, is_settled = self.workload, not self.workload.confirm
        sections = self._sections(queues, 0)
        room, size = frame_bytes_max - _OVERHEAD_BYTES, len(sections) + workload.size
        if len(sections) + STAMP_BYTES > room:
            raise WorkloadError(f"the headers do not fit in the broker's frames of {room} bytes")
        out = BytesWriter()
        if size <= room:
            write_transfer(out, 0, 0, 0, is_settled, size)
        else:
            write_partial_transfer(out, 0, 0, 0, is_settled, room, has_more=True)
        head = out.getvalue() + sections
        slots = placeholder_slots(head) + [(at, at + 4, DELIVERY_ID) for at in _ID_OFFSETS]
        if workload.priority:
            other = out.getvalue() + self._sections(queues, 1)
            at = next(at for at, octet in enumerate(other) if octet != head[at])
            slots.append((at, at + 1, PRIORITY))
        rest = [bytes(min(size, room) - len(sections) - STAMP_BYTES)]
        for at in range(room, size, room):
            transfer = amqp.encode(amqp.Transfer(0, more=at + room < size))
            rest.append(frame_of(AMQP_FRAME, 0, transfer + bytes(min(room, size - at))))
        return cut(head, slots, b"".join(rest)), len(rest)

    def _address(self, queue: str, key: str) -> str:
        exchange, routing_key = self.topology.exchange, self.topology.routing_key(queue, key)
        address = queue_address(routing_key)
        if exchange:
            address = f"/exchanges/{quote(exchange, safe='')}/{quote(routing_key, safe='')}"
        for placeholder in PLACEHOLDERS.values():
            address = address.replace(quote(placeholder), placeholder)
        return address

    def _sections(self, queues: range, priority: int) -> bytes:
        """Return what precedes the payload: the conversion of what 0-9-1 would send, and `to`."""
        queue = digits(queues[0]) if len(queues) == 1 else PLACEHOLDERS[QUEUE]
        key = PLACEHOLDERS[KEY] if self.workload.keys > 1 else digits(0)
        message = Message(NO_ADDRESS, self._properties(queue, key, priority), b"")
        converted: Sections = MessageEncoder().sections(message, True, 0)
        header, annotations, properties, application_properties = (
            None if at < 0 else decode_at(converted.data, at, len(converted.data))[0]
            for at in (
                converted.header_at,
                converted.annotations_at,
                converted.properties_at,
                converted.application_properties_at,
            )
        )
        assert isinstance(annotations, dict)
        del annotations[Symbol("x-exchange")], annotations[Symbol("x-routing-key")]
        if self.target(queues) is None:
            fields = [*(properties if isinstance(properties, list) else []), None, None, None]
            fields[TO] = self._address(queue, key)
            properties = fields
        values = {
            codes.HEADER: header,
            codes.MESSAGE_ANNOTATIONS: annotations,
            codes.PROPERTIES: properties,
            codes.APPLICATION_PROPERTIES: application_properties,
        }
        out = BytesWriter()
        out.write(b"".join(encode(Described(*item)) for item in values.items() if item[1]))
        out.write(b"\x00\x53\x75")
        write_size(out, codes.BINARY8, self.workload.size)
        return out.getvalue()
