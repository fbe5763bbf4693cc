"""The topic and headers matchers, against the plainest reading of the rules."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.arguments import Arguments
from leveret.broker.binding import Binding, Destination
from leveret.broker.records import ExchangeRecord
from leveret.broker.routing.exchange import BUILT_IN_EXCHANGE_TYPES, Exchange
from leveret.message.message import Message, make_address
from tests.support.strategies import pika_fields, seeded
from tests.support.wire import headers_property, sized

keys = st.lists(st.sampled_from(["a", "b", "", "*", "#", "#", "a*"]), max_size=5).map(".".join)
some_headers = st.dictionaries(
    st.sampled_from(["a", "b", "x-c"]), st.sampled_from([1, 2, "1", True, None]), max_size=3
)
modes = st.sampled_from([None, "all", "any", "all-with-x", "any-with-x"])


def topic_matches(pattern, key):
    @cache
    def matches(wanted, words):
        if not wanted:
            return not words
        if wanted[0] == "#":
            return matches(wanted[1:], words) or (bool(words) and matches(wanted, words[1:]))
        return bool(words) and wanted[0] in ("*", words[0]) and matches(wanted[1:], words[1:])

    return matches(*(tuple(text.split(".")) if text else () for text in (pattern, key)))


def headers_match(mode, wanted, headers):
    met = [
        name in headers and (value is None or repr(value) == repr(headers[name]))
        for name, value in wanted.items()
        if mode.endswith("with-x") or not name.startswith("x-")
    ]
    return all(met) if mode.startswith("all") else any(met)


class Bound:
    """An exchange whose bindings lead to destinations numbered in order."""

    def __init__(self, exchange_type, keys_and_arguments):
        matcher = BUILT_IN_EXCHANGE_TYPES[exchange_type](Arguments(b"", "x"))
        exchange = Exchange(ExchangeRecord(0, "/", "x", exchange_type, False, False, b""), matcher)
        self._matcher = exchange.matcher
        self.bindings = {
            number: Binding(0, exchange, Destination(number, "q", False), key, pika_fields(table))
            for number, (key, table) in enumerate(keys_and_arguments)
        }
        for binding in self.bindings.values():
            self._matcher.add(binding)

    def unbind(self, numbers):
        for number in numbers & self.bindings.keys():
            self._matcher.remove(self.bindings.pop(number))

    def reached(self, key, headers):
        properties, found = headers_property(sized(pika_fields(headers))), []
        self._matcher.match(key, Message(make_address("x", key), properties, b""), found)
        return {binding.destination.id for binding in found}


@settings(seeded, max_examples=150)
@given(
    st.lists(keys, max_size=8), st.lists(keys, min_size=3, max_size=6), st.sets(st.integers(0, 7))
)
def test_topics(patterns, published, unbound):
    bound = Bound("topic", [(pattern, {}) for pattern in patterns])
    for numbers in (set(), unbound):
        bound.unbind(numbers)
        for key in published:
            expected = {number for number in bound.bindings if topic_matches(patterns[number], key)}
            assert bound.reached(key, {}) == expected


@pytest.mark.timeout(20)  # Backtracking would take centuries.
@pytest.mark.parametrize(
    "pattern",
    ["#." * 100 + "z", "#.a." * 60 + "z", "#.*." * 60 + "z"],
    ids=["hashes", "words", "stars"],
)
@pytest.mark.parametrize("key", ["z", "a." * 59 + "z", "a." * 127 + "z", "a." * 127 + "y"], ids=len)
def test_binding_with_a_hundred_hashes(pattern, key):
    assert bool(Bound("topic", [(pattern, {})]).reached(key, {})) == topic_matches(pattern, key)


@settings(seeded, max_examples=150)
@given(
    st.lists(st.tuples(modes, some_headers), max_size=6),
    st.lists(some_headers, min_size=2, max_size=4),
    st.sets(st.integers(0, 5)),
)
def test_headers(rules, published, unbound):
    tables = [wanted | ({"x-match": mode} if mode else {}) for mode, wanted in rules]
    bound = Bound("headers", [("", table) for table in tables])
    for numbers in (set(), unbound):
        bound.unbind(numbers)
        for headers in published:
            matching = {
                number
                for number, (mode, wanted) in enumerate(rules)
                if headers_match(mode or "all", wanted, headers)
            }
            assert bound.reached("", headers) == matching & bound.bindings.keys()
