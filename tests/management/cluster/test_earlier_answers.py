"""A node must decode the answers of release 0.1, or it shows 0 for what such a node holds."""

import msgspec
import pytest

from leveret.management.views.definitions import Vhost
from leveret.management.views.node import Node, Overview
from leveret.management.views.topology import Exchange, QueueInFull

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    ("view", "required"),
    [(QueueInFull, 47), (Exchange, 10), (Vhost, 19), (Node, 39), (Overview, 11)],
)
def test_a_field_that_the_earlier_release_lacks_has_a_default(view, required):
    assert sum(field.required for field in msgspec.structs.fields(view)) == required
