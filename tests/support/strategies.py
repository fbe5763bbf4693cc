"""Settings and strategies that these tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from pika.data import encode_table

from tests.support.wire import sized

seeded = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

short_texts = st.text(max_size=8) | st.sampled_from(["a" * 127, "é" * 64])


def tables_of(leaves):
    values = st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(short_texts, inner, max_size=3),
        max_leaves=5,
    )
    return st.dictionaries(short_texts, values, max_size=4)


plain_values = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=8)
plain_tables = tables_of(plain_values)


def nested_table(depth, letter=b"F"):
    """The fields of a table that is `depth` deep, itself included."""
    value = b"V"
    for _ in range(depth - 1):
        value = letter + sized(b"\x01k" + value if letter == b"F" else value)
    return b"\x01k" + value


def flipped(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


def pika_fields(table):
    pieces = []
    encode_table(pieces, table)
    return b"".join(pieces)[4:]
