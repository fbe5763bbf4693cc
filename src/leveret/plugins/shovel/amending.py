"""Sets the annotations and properties that a shovel adds for an AMQP 1.0 destination."""

import time

from leveret.message.amqp10 import codes
from leveret.message.amqp10.reading import read_descriptor, skip
from leveret.message.amqp10.types import Described, Pairs, Symbol
from leveret.message.amqp10.values import decode, encode
from leveret.plugins.shovel.definition import Definition


class Amender:
    """Edits the sections before a body. One that it need not change stays byte for byte."""

    def __init__(self, definition: Definition, cluster: str, shovel: str) -> None:
        self._adds_timestamp = definition.adds_timestamp_header
        self._properties = definition.amqp10_properties
        self._application_properties: dict[object, object] = dict(
            definition.application_properties.items()
        )
        annotations = dict(definition.message_annotations)
        if definition.adds_forward_header:
            annotations |= {"x-opt-shovelled-by": cluster, "x-opt-shovel-name": shovel}
            annotations["x-opt-shovel-type"] = "dynamic"
        self._annotations: dict[object, object] = {Symbol(k): v for k, v in annotations.items()}

    @property
    def is_needed(self) -> bool:
        changes = self._properties or self._application_properties or self._annotations
        return self._adds_timestamp or bool(changes)

    def amend(self, head: bytes) -> bytes:
        sections: dict[int, bytes] = {}
        at = 0
        while at < len(head) and (code := read_descriptor(head, at)) < codes.DATA:
            stop = skip(head, at, len(head))
            sections[code], at = head[at:stop], stop
        if self._adds_timestamp:
            self._annotations[Symbol("x-opt-shovelled-timestamp")] = int(1000 * time.time())
        _merge(sections, codes.MESSAGE_ANNOTATIONS, self._annotations)
        _merge(sections, codes.APPLICATION_PROPERTIES, self._application_properties)
        if self._properties:
            old = _value(sections, codes.PROPERTIES)
            fields = dict(enumerate(old if isinstance(old, list) else [])) | self._properties
            new = [fields.get(index) for index in range(max(fields) + 1)]
            sections[codes.PROPERTIES] = encode(Described(codes.PROPERTIES, new))
        return b"".join(sections[code] for code in sorted(sections)) + head[at:]


def _value(sections: dict[int, bytes], code: int) -> object:
    section = decode(sections[code]) if code in sections else None
    return section.value if isinstance(section, Described) else None


def _merge(sections: dict[int, bytes], code: int, added: dict[object, object]) -> None:
    if added:
        old = _value(sections, code)
        pairs = (
            old.items if isinstance(old, Pairs) else old.items() if isinstance(old, dict) else []
        )
        kept = [(key, value) for key, value in pairs if not (isinstance(key, str) and key in added)]
        sections[code] = encode(Described(code, Pairs([*kept, *added.items()])))
