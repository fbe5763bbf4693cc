"""Any JSON value is either a valid definition or refused with a cause."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError
from leveret.plugins.shovel.definition import _Value, parse_definition
from tests.plugins.shovel.sides import value
from tests.support.strategies import seeded

KEYS = [name.replace("_", "-") for name in _Value.__struct_fields__]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


@seeded
@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_any_value_is_a_definition_or_a_refusal(changes):
    with suppress(RefusalError):
        definition = parse_definition(json.dumps(value("amqp://", "amqp://") | changes).encode())
        assert 1 <= definition.prefetch <= 65535
