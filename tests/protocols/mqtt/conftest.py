from contextlib import ExitStack, closing

import pytest

from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.manual import MqttNode
from tests.protocols.mqtt.packets import V5, V311
from tests.support.operator import PASSWORD
from tests.support.process import BrokerProcess


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    ports = {"mqtt_port": 0, "web_mqtt_port": 0}
    with BrokerProcess(tmp_path_factory.mktemp("mqtt") / "data", **ports) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def amqp(operator):
    return operator.channel()


@pytest.fixture
def tap(amqp):
    """Provide a function that declares a queue and binds it to amq.topic."""

    def bind(key="#", arguments=None):
        queue = amqp.queue_declare("", arguments=arguments).method.queue
        amqp.queue_bind(queue, "amq.topic", key)
        return queue

    return bind


@pytest.fixture(params=[V311, V5], ids=["3.1.1", "5"])
def version(request):
    return request.param


@pytest.fixture
def mqtt(broker, operator):
    """Provide a function that connects raw clients to the operator's virtual host."""
    with ExitStack() as stack:

        def connect(client_id="", version=V5, user="guest", **options):
            password = "guest" if user == "guest" else PASSWORD
            options = {"user": f"{operator.vhost}:{user}", "password": password} | options
            client = stack.enter_context(closing(Raw(dial(broker), version)))
            return client.connect(client_id, **options)

        yield connect


@pytest.fixture
def new_node():
    with ExitStack() as stack:
        yield lambda **limits: stack.enter_context(closing(MqttNode(**limits)))


@pytest.fixture
def node(new_node):
    return new_node()
