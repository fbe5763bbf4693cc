"""A queue feature is one class and one line of registration. This file adds one."""

import pytest
from pika import spec

from leveret.broker.queue.feature import ADMIT, NO_FEATURES, REFUSE, Feature
from leveret.broker.queue.features.length_limit import LengthLimit
from leveret.broker.queue.features.registry import FEATURES
from tests.broker.queue.model.client import Client
from tests.broker.queue.model.test_features import declare, drain, is_accepted
from tests.support.wire import method_frame


class MaxMessageSize(Feature):
    """Refuses a message whose body is larger than `x-max-message-bytes`."""

    ARGUMENTS = ("x-max-message-bytes",)

    @staticmethod
    def is_enabled(options):
        return options.arguments.non_negative_integer("x-max-message-bytes") is not None

    def configure(self, options):
        self._bytes_max = options.arguments.non_negative_integer("x-max-message-bytes")

    def admit(self, message, options, outcome):
        return ADMIT if options.ignore_limits or message.size() <= self._bytes_max else REFUSE

    def admit_all(self, messages):
        return messages if all(m.size() <= self._bytes_max for m in messages) else None


LIMITED = {"x-max-message-bytes": 5}


@pytest.fixture(autouse=True)
def _registered():
    FEATURES.insert(FEATURES.index(LengthLimit), MaxMessageSize)
    yield
    FEATURES.remove(MaxMessageSize)


def test_the_feature_refuses_a_publish_before_and_after_a_restart(node):
    client = declare(node, LIMITED)
    assert [is_accepted(client, body, None) for body in ("short", "too long")] == [True, False]
    node.restart()
    client = declare(node, LIMITED)
    assert not is_accepted(client, "too long", None)
    assert drain(client) == ["short"]


def test_the_feature_applies_to_dead_letters_too(node):
    declare(node, LIMITED)
    dying = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"}
    client = declare(node, dying, "source")
    assert all(is_accepted(client, body, None, "source") for body in ("too long", "short"))
    assert drain(client) == ["short"]
    assert drain(client, "leveret.parked") == ["too long"]


@pytest.mark.parametrize(
    ("name", "arguments"), [("new", {"x-max-message-bytes": -1}), ("q", {"x-max-message-bytes": 6})]
)
def test_a_declare_checks_and_compares_the_new_argument(node, name, arguments):
    declare(node, LIMITED)
    method = spec.Queue.Declare(0, name, durable=True, arguments=arguments)
    (closed,) = Client(node).send(method_frame(1, method))
    assert closed.reply_code == 406
    assert "x-max-message-bytes" in closed.reply_text


def test_a_queue_calls_only_the_hooks_of_the_features_that_it_has(node):
    declare(node, LIMITED)
    assert is_accepted(declare(node, None, "plain"), "of any length", None, "plain")
    queues = node.broker.vhosts["/"].queues
    assert queues["plain"].backend.features is NO_FEATURES
    features = queues["q"].backend.features
    assert [type(feature) for feature in features.admit] == [MaxMessageSize]
    assert features.on_enqueued == features.on_removed == ()
