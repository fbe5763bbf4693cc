"""Random filters, against a model that shares nothing with the parser or the evaluator."""

import math
import operator
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.queue.features.position_ranges import RANGES_MAX, PositionRanges
from tests.broker.filters.messages import amqp091, amqp10, truth

VALUES = {"i": 7, "j": -2, "zero": 0, "s": "ab", "t": "b", "yes": True, "no": False, "null": None}
MESSAGES = [
    build(**{field: {f"_{name}": value for name, value in VALUES.items()}})
    for build, field in ((amqp091, "headers"), (amqp10, "properties"))
]
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SUMS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
few = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def kind(value):
    return float if type(value) is int else type(value)


def model(symbol, left, right):
    if symbol in ("AND", "OR"):
        truths = [value if kind(value) is bool else None for value in (left, right)]
        return (min if symbol == "AND" else max)(truths, key=[False, None, True].index)
    if left is None or right is None:
        return None
    is_alike = kind(left) is kind(right)
    if symbol in ("=", "<>"):
        return (is_alike and left == right) == (symbol == "=")
    if symbol in ORDERS:
        return is_alike and kind(left) is not bool and ORDERS[symbol](left, right)
    if not is_alike or kind(left) is not float:
        return None
    if symbol in SUMS:
        return SUMS[symbol](left, right)
    if right and symbol == "/":
        return left / right
    return int(math.fmod(left, right)) if right and type(left) is type(right) is int else None


def combine(symbol, left, right):
    return f"({left[0]} {symbol} {right[0]})", model(symbol, left[1], right[1])


# Pairs of a text and its value.
leaves = st.sampled_from(
    [(f"_{name}", value) for name, value in VALUES.items()]
    + [("absent", None), ("3", 3), ("7.0", 7.0), ("0.5", 0.5), ("'ab'", "ab"), ("TRUE", True)]
)
symbols = st.sampled_from(["AND", "OR", "=", "<>", "/", "%", *ORDERS, *SUMS])
expressions = st.recursive(
    leaves, lambda inner: st.builds(combine, symbols, inner, inner), max_leaves=6
)


@few
@given(expressions, st.sampled_from(["AND", "OR", "=", "<>", *ORDERS]), expressions)
def test_expressions(left, symbol, right):
    text, expected = combine(symbol, left, right)
    assert [truth(text, message) for message in MESSAGES] == [expected] * 2


@few
@given(st.lists(st.sampled_from(["a", "é", "%", "%", "_", "!%"]), max_size=6), st.data())
def test_like(pattern, data):
    wildcards = {"%": ".*", "_": ".", "!%": "%"}
    regex = re.compile("".join(wildcards.get(item, item) for item in pattern), re.DOTALL)
    fillers = st.sampled_from(["", "a", "é", "%", "a\n€", "😀"])
    text = "".join(item if item in "aé" else data.draw(fillers) for item in pattern)
    for value in (text, text[1:], text + "a"):
        found = truth(f"v LIKE '{''.join(pattern)}' ESCAPE '!'", amqp091(headers={"v": value}))
        assert found == bool(regex.fullmatch(value))


@few
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(1, 5))))
def test_few_position_ranges_are_exact(changes):
    ranges, expected = PositionRanges(), set()
    for is_added, first, count in changes:
        (ranges.add if is_added else ranges.remove)(first, first + count)
        (expected.update if is_added else expected.difference_update)(range(first, first + count))
        assert positions_in(ranges) == expected
        assert ranges.bounds == sorted(set(ranges.bounds))


def test_many_position_ranges_are_joined():
    ranges, added = PositionRanges(), {number * number % 9973 for number in range(1000)}
    for position in added:
        ranges.add(position, position + 1)
        assert len(ranges.bounds) <= 2 * RANGES_MAX
    assert positions_in(ranges) >= added


def positions_in(ranges):
    pairs = zip(ranges.bounds[::2], ranges.bounds[1::2], strict=True)
    return {position for first, end in pairs for position in range(first, end)}
