"""Field tables round-trip, agree with other codecs, and refuse malformed bytes."""

import struct
from datetime import UTC, datetime
from decimal import Decimal

import pamqp.decode
import pamqp.encode
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.message.table import (
    NESTING_MAX,
    MalformedError,
    Timestamp,
    UnknownTypeError,
    check_table,
    comparable,
    decode_table,
    decode_value,
    encode_table,
    encode_value,
    join_table,
    split_table,
)
from tests.support.strategies import (
    nested_table,
    pika_fields,
    plain_tables,
    plain_values,
    seeded,
    tables_of,
)
from tests.support.wire import sized

INTEGER_FORMATS = {b"b": "b", b"B": "B", b"s": "h", b"u": "H", b"I": "i", b"i": "I", b"l": "q"}


def check(table):
    check_table(table, 0, len(table), 1)


@seeded
@given(
    tables_of(
        plain_values
        | st.binary(max_size=8)
        | st.floats(allow_nan=False)
        | st.integers(0, 2**64 - 1).map(Timestamp)
    )
)
def test_round_trip(table):
    encoded = encode_table(table)
    check(encoded)
    assert repr(decode_table(encoded)) == repr(table)  # As text, because True == 1.


@seeded
@given(plain_tables)
def test_agrees_with_other_codecs(table):
    for foreign in (pika_fields(table), pamqp.encode.field_table(table)[4:]):
        check(foreign)
        assert decode_table(foreign) == table
        assert join_table(split_table(foreign)) == foreign
    assert pamqp.decode.field_table(sized(encode_table(table)))[1] == table


def test_reads_the_types_that_only_clients_write():
    written = {"D": Decimal("12.34"), "T": datetime.fromtimestamp(99, UTC), "f": 1.5}
    assert decode_table(pamqp.encode.field_table(written)[4:]) == written | {"T": Timestamp(99)}


@seeded
@given(st.integers(0, 127))
def test_comparison_ignores_width_but_not_type(number):
    values = [letter + struct.pack(f">{code}", number) for letter, code in INTEGER_FORMATS.items()]
    assert {decode_value(value) for value in values} == {number}
    assert len({comparable(value) for value in values}) == 1
    for other in (str(number), bool(number), number + 1):
        assert comparable(encode_value(other)) != comparable(values[0])


@seeded
@given(st.binary(max_size=8), st.binary(max_size=8))
def test_text_that_is_not_utf_8_is_kept(name, text):
    table = bytes([len(name)]) + name + b"S" + sized(text)
    assert encode_table(decode_table(table)) == table


def test_first_of_two_fields_with_one_name_counts():
    assert decode_table(b"\x01kb\x01\x01kb\x02") == {"k": 1}


@seeded
@given(plain_tables)
def test_cut_table_is_refused_unless_cut_between_fields(table):
    encoded, items = encode_table(table), list(table.items())
    between_fields = {len(encode_table(dict(items[:count]))) for count in range(len(items))}
    for end in set(range(len(encoded))) - between_fields:
        with pytest.raises(MalformedError):
            check_table(encoded, 0, end, 1)


@pytest.mark.parametrize("letter", [b"F", b"A"])
def test_nesting_is_limited(letter):
    deepest = nested_table(NESTING_MAX, letter)
    check(deepest)
    assert encode_table(decode_table(deepest)) == deepest
    for depth in (NESTING_MAX + 1, 10_000):
        for read in (check, decode_table):
            with pytest.raises(MalformedError, match="nested"):
                read(nested_table(depth, letter))


def test_every_other_letter_is_unknown():
    for letter in set(range(256)) - set(b"tVbsIlLBuifdDTSxAF"):
        with pytest.raises(UnknownTypeError):
            check(bytes([0, letter]) + bytes(8))
