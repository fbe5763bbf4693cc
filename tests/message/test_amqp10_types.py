"""AMQP 1.0's type system, checked against Qpid Proton's."""

import contextlib
from uuid import UUID

import proton
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.message.amqp10 import codes, reading
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import DEPTH_MAX, DecodeError
from leveret.message.amqp10.types import (
    Array,
    Byte,
    Char,
    Decimal,
    Described,
    Float,
    Int,
    Pairs,
    Short,
    Symbol,
    Timestamp,
    UByte,
    UInt,
    ULong,
    UShort,
)
from leveret.message.amqp10.values import composite, decode, encode
from tests.support.amqp10_values import values


def exactly(value):
    """Return a form of a value that compares its types too."""
    if isinstance(value, dict | Pairs):
        pairs = value.items() if isinstance(value, dict) else value.items
        return "map", [exactly(list(pair)) for pair in pairs]
    if isinstance(value, Array):
        return "array", value.code, exactly(value.items), exactly(list(value.descriptors))
    if isinstance(value, Described):
        return "described", exactly(value.descriptor), exactly(value.value)
    return [exactly(item) for item in value] if isinstance(value, list) else (type(value), value)


@pytest.mark.parametrize(
    ("value", "encodings"),
    [
        (None, "40"),
        (True, "41 5601"),
        (False, "42 5600"),
        (UByte(255), "50ff"),
        (Byte(-1), "51ff"),
        (UShort(258), "600102"),
        (Short(-2), "61fffe"),
        (UInt(0), "43 5200 7000000000"),
        (UInt(255), "52ff 70000000ff"),
        (ULong(0), "44 5300 800000000000000000"),
        (ULong(2**64 - 1), "80ffffffffffffffff"),
        (Int(-1), "54ff 71ffffffff"),
        (Int(128), "7100000080"),
        (-128, "5580 81ffffffffffffff80"),
        (Float(1.5), "723fc00000"),
        (1.5, "823ff8000000000000"),
        (Decimal(b"\x01\x02\x03\x04"), "7401020304"),
        (Decimal(bytes(16)), "94" + "00" * 16),
        (Char("\U0001f407"), "730001f407"),
        (Timestamp(-1), "83ffffffffffffffff"),
        (UUID(int=1), "98" + "00" * 15 + "01"),
        (b"\xff", "a001ff b000000001ff"),
        ("é", "a102c3a9 b100000002c3a9"),
        (Symbol("a"), "a30161 b30000000161"),
        ([], "45 c00100 d00000000400000000"),
        ({Symbol("a"): None}, "c10502a3016140 d10000000800000002a3016140"),
        (Pairs([(UInt(1), None), (1, None)]), "c10704520140550140"),
        (Array(codes.UINT, [UInt(1)]), "e006017000000001 e003015201 f000000006000000015201"),
        (Array(codes.BOOLEAN, [True, True]), "e00402560101 e0020241"),
        (Array(codes.UBYTE, [UByte(1)], (ULong(7),)), "e006010053075001"),
        (Described(ULong(0x24), []), "00532445 00800000000000000024c00100"),
        (Described(-1, None), "0055ff40"),  # A peer may send it, and be echoed.
    ],
)
def test_every_encoding_of_a_type_is_read_and_the_first_is_written(value, encodings):
    forms = [bytes.fromhex(form) for form in encodings.split()]
    assert encode(value) == forms[0]
    for form in forms:
        assert exactly(decode(form)) == exactly(value)
        assert reading.skip(form + b"\x40", 0, len(form) + 1) == len(form)


@settings(max_examples=100)
@given(values)
def test_a_value_keeps_its_types_and_proton_reads_it(value):
    encoded = encode(value)
    assert exactly(decode(encoded)) == exactly(value)
    assert proton.Data().decode(encoded) == len(encoded)


@settings(max_examples=100)
@given(values, st.data())
def test_damaged_bytes_decode_or_raise_a_decode_error(value, data):
    encoded = bytearray(encode(value))
    with pytest.raises(DecodeError):
        decode(bytes(encoded[: data.draw(st.integers(0, len(encoded) - 1))]))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(DecodeError):
        assert encode(decode(bytes(encoded)))


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        ("57", "unknown format code 0x57"),
        ("5602", "neither 0 nor 1"),
        ("730000d800", "no Unicode character"),
        ("a101ff", "not UTF-8"),
        ("c1020140", "key without a value"),
        ("c003014040", "longer than its items"),
        ("d000000004ffffffff", "runs past the end"),
        ("f000000005ffffffff40", "too many elements"),
        ("f000000005ffffffff45", "too many elements"),
        ("00" * 100_000, "nested more than"),
        ("005301" * 100 + "40", "nested more than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_value_is_refused_with_its_cause(encoded, cause):
    with pytest.raises(DecodeError, match=cause):
        decode(bytes.fromhex(encoded))


def test_nesting_has_a_limit():
    value = [None]
    for _ in range(DEPTH_MAX - 1):
        value = [value]
    assert decode(encode(value)) == value
    with pytest.raises(DecodeError, match="nested"):
        decode(encode([value]))


def test_arrays_of_empty_elements_are_checked_without_counting_them():
    inner = bytes.fromhex("00000005ffffffff40")
    content = (1000).to_bytes(4, "big") + b"\xf0" + inner * 1000
    encoded = b"\xf0" + len(content).to_bytes(4, "big") + content
    assert reading.check(encoded, 0, len(encoded), 0) == len(encoded)


@pytest.mark.parametrize("descriptor", [0x14, "amqp:transfer:list"])
def test_fields_are_read_under_either_descriptor_and_may_be_left_off(descriptor):
    encoded = encode(Described(descriptor, composite(0, UInt(7), None, b"tag", True).value))
    fields = FieldReader()
    assert fields.open(encoded + b"payload", 0, len(encoded) + 7) == 0x14
    assert (fields.unsigned(-1), fields.unsigned(-1), fields.content()) == (7, -1, b"tag")
    assert (fields.boolean(False), fields.boolean(False), fields.content()) == (True, False, None)
    assert fields.end == len(encoded)
