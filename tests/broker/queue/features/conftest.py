"""One broker with its API, for the fixtures of the protocol tests."""

import pytest

from tests.management.client import Api
from tests.support.process import BrokerProcess


@pytest.fixture(scope="package")
def broker(request, tmp_path_factory):
    if request.config.getoption("--spread"):
        yield request.getfixturevalue("spread_cluster").nodes[0]
        return
    data_dir = tmp_path_factory.mktemp("features") / "data"
    with BrokerProcess(data_dir, password_hashing="sha256") as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture
def broker_url(broker):
    return broker.url


@pytest.fixture(scope="package")
def api(broker):
    return Api.of(broker)


@pytest.fixture
def view(api):
    return lambda queue: api.get(f"queues/%2F/{queue}")


@pytest.fixture
def set_policy(api):
    """Give a queue a policy in place of these arguments, or with None take it away."""
    names = set()

    def put(queue, arguments):
        if arguments is None:
            names.remove(queue)
            api.delete(f"policies/%2F/{queue}")
        else:
            names.add(queue)
            definition = {name.removeprefix("x-"): value for name, value in arguments.items()}
            api.put(f"policies/%2F/{queue}", pattern=f"^{queue}$", definition=definition)

    yield put
    for name in names:
        api.delete(f"policies/%2F/{name}")


@pytest.fixture(params=["argument", "policy", "quorum"])
def queue_with(request, new_queue, set_policy):
    """Declare a queue with these settings, as arguments or through a policy."""

    def declare(settings, declared=None):
        arguments = dict(declared or {})
        if request.param == "quorum":
            arguments["x-queue-type"] = "quorum"
        if request.param != "policy":
            return new_queue(arguments | settings, durable=True)
        queue = new_queue(arguments, durable=True)
        set_policy(queue, settings)
        return queue

    return declare


@pytest.fixture
def delayed_exchange(new_exchange):
    return new_exchange("x-delayed-message", {"x-delayed-type": "direct"}, durable=True)


@pytest.fixture
def parked(channel):
    channel.queue_declare("leveret.parked", durable=True)
    channel.queue_purge("leveret.parked")
    return "leveret.parked"
