"""The table-driven method codec, against pamqp's."""

import pamqp.commands
import pamqp.decode
import pamqp.encode
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.message.table import encode_table
from leveret.protocols.amqp091 import methods
from tests.support.strategies import seeded
from tests.support.wire import METHOD, frame

# pamqp does not know AMQP 0-8's `access` class.
KNOWN = {
    name: method
    for name, method in vars(methods).items()
    if isinstance(method, methods.Method) and not name.startswith("ACCESS")
}
VALUES = {
    "bit": st.booleans(),
    "octet": st.integers(0, 255),
    "short": st.integers(0, 2**16 - 1),
    "long": st.integers(0, 2**32 - 1),
    "longlong": st.integers(0, 2**63 - 1),
    "shortstr": st.text(max_size=6) | st.just("a" * 255),
    "longstr": st.text(max_size=6),
    "table": st.sampled_from([{}, {"k": "v"}, {"a": [True], "b": {"c": None}}]),
}


def as_leveret_has_it(kind, value):
    if kind == "table":
        return encode_table(value)
    return value.encode() if kind == "longstr" else value


def draw_method(data, method):
    """A payload that pamqp encoded, and the values in it."""
    foreign = pamqp.commands.INDEX_MAPPING[method.id]
    payload, values, bit = bytearray(method.id.to_bytes(4)), [], 0
    for name in foreign.__slots__:
        kind = foreign.amqp_type(name)
        value = 0 if name == "ticket" else data.draw(VALUES[kind], label=name)
        if kind == "bit":
            payload += b"" if bit else b"\0"
            payload[-1] |= value << bit
        else:
            payload += pamqp.encode.by_type(value, kind)
        bit = bit + 1 if kind == "bit" else 0
        if name != "ticket":
            values.append(as_leveret_has_it(kind, value))
    return bytes(payload), values


@pytest.mark.parametrize("name", KNOWN)
@settings(seeded, max_examples=8)
@given(data=st.data())
def test_agrees_with_pamqp_and_refuses_any_other_length(name, data):
    method = KNOWN[name]
    payload, values = draw_method(data, method)
    assert method.decode(payload) == values
    assert method.frame(7, *values) == frame(METHOD, 7, payload)
    for wrong in [payload[:end] for end in range(4, len(payload))] + [payload + b"\0"]:
        with pytest.raises(RefusalError) as refusal:
            method.decode(wrong)
        assert refusal.value.code == ReplyCode.FRAME_ERROR


def test_names_match_their_numbers():
    for name, method in KNOWN.items():
        foreign = pamqp.commands.INDEX_MAPPING[method.id].name
        assert foreign.replace(".", "").upper() == name.replace("_", "")


def test_short_string_must_be_utf_8():
    with pytest.raises(RefusalError, match="UTF-8"):
        methods.BASIC_CANCEL.decode(bytes(4) + b"\x01\xff\x00")


@seeded
@given(st.integers(200, 260), st.text(max_size=20))
def test_close_text_is_cut_between_characters(length, ending):
    refusal = RefusalError(ReplyCode.NOT_FOUND, "a" * length + ending)
    payload = methods.close_frame(1, refusal, 0)[7:-1]
    text = pamqp.decode.short_str(payload[6:])[1]
    assert text == str(refusal) or str(refusal).startswith(text.removesuffix("..."))
