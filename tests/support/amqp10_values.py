"""Hypothesis strategies for AMQP 1.0 values."""

from hypothesis import strategies as st

from leveret.message.amqp10 import codes, types


def _integers(kind, bits, *, signed):
    lowest = -(1 << bits - 1) if signed else 0
    return st.integers(lowest, lowest + (1 << bits) - 1).map(kind)


texts = st.text(max_size=8) | st.just("é" * 150)
symbols = st.text("abx-", max_size=6).map(types.Symbol)
ulongs = _integers(types.ULong, 64, signed=False)
timestamps = _integers(types.Timestamp, 64, signed=True)
_BY_CODE = {
    codes.NULL: st.none(),
    codes.BOOLEAN: st.booleans(),
    codes.UBYTE: _integers(types.UByte, 8, signed=False),
    codes.USHORT: _integers(types.UShort, 16, signed=False),
    codes.UINT: _integers(types.UInt, 32, signed=False),
    codes.ULONG: ulongs,
    codes.BYTE: _integers(types.Byte, 8, signed=True),
    codes.SHORT: _integers(types.Short, 16, signed=True),
    codes.INT: _integers(types.Int, 32, signed=True),
    codes.LONG: _integers(int, 64, signed=True),
    codes.FLOAT: st.floats(width=32, allow_nan=False).map(types.Float),
    codes.DOUBLE: st.floats(allow_nan=False),
    codes.DECIMAL64: st.binary(min_size=8, max_size=8).map(types.Decimal),
    codes.CHAR: st.characters(codec="utf-8").map(types.Char),
    codes.TIMESTAMP: timestamps,
    codes.UUID: st.uuids(),
    codes.BINARY32: st.binary(max_size=8),
    codes.STRING32: texts,
    codes.SYMBOL32: symbols,
}
scalars = st.one_of(*_BY_CODE.values())
_arrays = st.one_of(
    *(st.builds(types.Array, st.just(c), st.lists(s, max_size=3)) for c, s in _BY_CODE.items())
)
values = st.recursive(
    scalars | _arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(symbols | texts | ulongs, inner, max_size=3)
        | st.builds(types.Described, symbols | ulongs, inner)
    ),
    max_leaves=6,
)
