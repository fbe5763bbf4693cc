"""Virtual hosts and users: their limits, and what their deletion does to clients."""

import pytest
from pika.exceptions import (
    ConnectionClosedByBroker,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
)

from tests.support.messaging import (
    closes_channel,
    depth,
    drain,
    get,
    publish,
    queue_exists,
    wait_on,
)
from tests.support.operator import PASSWORD, Operator
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def forced_out(channel, reason):
    with pytest.raises(ConnectionClosedByBroker) as closed:
        wait_on(channel, lambda: False)
    return (closed.value.reply_code, closed.value.reply_text) == (
        320,
        f"CONNECTION_FORCED - {reason}",
    )


def test_vhosts_share_no_queue(operator, broker):
    with Operator(broker) as other:
        here, there = operator.channel(), other.channel()
        for channel in (here, there):
            channel.queue_declare("orders")
        publish(here, "orders", b"ours")
        assert (depth(here, "orders"), depth(there, "orders")) == (1, 0)


def test_deleting_a_vhost_closes_its_connections_and_leaves_nothing(operator):
    user = operator.add_user()
    channel = operator.channel(user)
    channel.queue_declare("orders", durable=True)
    operator.set_policy({"max-length": 1})
    operator.delete(f"vhosts/{operator.vhost}")
    assert forced_out(channel, f"vhost '{operator.vhost}' is deleted")
    operator.put(f"vhosts/{operator.vhost}")
    assert not queue_exists(operator.connect(), "orders")
    assert operator.request("GET", f"policies/{operator.vhost}") == (200, [])
    with pytest.raises(ProbableAccessDeniedError):
        operator.connect(user)


def test_deleting_a_user_closes_their_connections(operator):
    user = operator.add_user()
    channel = operator.channel(user)
    operator.delete(f"users/{user}")
    assert forced_out(channel, f"user '{user}' is deleted")
    with pytest.raises(ProbableAuthenticationError):
        operator.connect(user)


def test_a_changed_password_replaces_the_remembered_one(operator):
    user = operator.add_user()
    operator.connect(user)
    operator.put(f"users/{user}", {"password": "another", "tags": ""})
    with pytest.raises(ProbableAuthenticationError):
        operator.connect(user)
    assert operator.connect(user, "another").is_open


@pytest.mark.parametrize("owner", ["vhost", "user"])
def test_a_connection_limit_refuses_one_more_until_one_closes(operator, owner):
    user = operator.add_user()
    name = operator.vhost if owner == "vhost" else user
    operator.put(f"{owner}-limits/{name}/max-connections", {"value": 1})
    first = operator.connect(user)
    with pytest.raises(ProbableAccessDeniedError, match=r"connection limit \(1\) is reached"):
        operator.connect(user)
    first.close()
    assert operator.connect(user).is_open


def test_a_channel_limit_counts_all_of_a_users_connections(operator):
    user = operator.add_user()
    operator.put(f"user-limits/{user}/max-channels", {"value": 1})
    operator.channel(user)
    with pytest.raises(ConnectionClosedByBroker, match=r"user limit of 1"):
        operator.channel(user)


def test_a_queue_limit_refuses_a_new_queue_but_not_parking(operator):
    operator.put(f"vhost-limits/{operator.vhost}/max-queues", {"value": 1})
    channel = operator.channel()
    for _ in range(2):
        channel.queue_declare("one", arguments={"x-dead-letter-exchange": "", "x-message-ttl": 0})
    publish(channel, "one", b"loops")
    wait_until(lambda: queue_exists(channel.connection, "leveret.parked"))
    detail = f"cannot declare queue 'two': queue limit in vhost '{operator.vhost}' (1) is reached"
    with closes_channel(channel, 406, detail):
        channel.queue_declare("two")


def test_a_vhosts_default_queue_type_applies_to_durable_queues(operator):
    operator.put(f"vhosts/{operator.vhost}", {"default_queue_type": "quorum"})
    channel = operator.channel()
    for _ in range(2):
        channel.queue_declare("lasting", durable=True)
    channel.queue_declare("brief")
    for queue in ("lasting", "brief"):
        publish(channel, queue, b"")
    assert get(channel, "lasting").headers == {"x-delivery-count": 0}
    assert get(channel, "brief").headers == {}


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_users_rights_and_policies_outlive_a_restart_and_no_secret_is_kept(tmp_path, ending):
    with BrokerProcess(tmp_path / "data", log_level="debug") as broker:
        with Operator(broker) as operator:
            user = operator.add_user(configure="^own")
            operator.set_policy({"max-length": 1})
            operator.channel(user).queue_declare("own", durable=True)
        getattr(broker, ending)()
        broker.start()
        with operator:
            with pytest.raises(ProbableAuthenticationError):
                operator.connect(user, "a-wrong-guess")
            with pytest.raises(ProbableAuthenticationError):
                operator.connect(PASSWORD, user)
            channel = operator.channel(user)
            publish(channel, "own", b"old", b"new")
            assert drain(channel, "own") == [b"new"]
            subject = f"queue 'other' in vhost '{operator.vhost}'"
            detail = f"configure access to {subject} refused for user '{user}'"
            with closes_channel(channel, 403, detail):
                channel.queue_declare("other")
    assert f"Refused the login of '{user}'" in broker.log()
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert PASSWORD.encode() not in written
    assert b"a-wrong-guess" not in written


@pytest.mark.parametrize("prefix", ["LEVERET", "RABBITMQ"])
def test_default_variables_seed_a_new_directory_only(tmp_path, prefix):
    def seeded_with(user):
        values = {"USER": user, "PASS": PASSWORD, "VHOST": "shop"}
        broker = BrokerProcess(tmp_path / "data")
        broker.variables = {f"{prefix}_DEFAULT_{name}": value for name, value in values.items()}
        return broker

    for user in ("first", "second"):
        with seeded_with(user) as broker:
            operator = Operator(broker, ("first", PASSWORD))
            _, users = operator.request("GET", "users")
            _, vhosts = operator.request("GET", "vhosts")
            assert [(user["name"], user["tags"]) for user in users] == [
                ("first", ["administrator"])
            ]
            assert [vhost["name"] for vhost in vhosts] == ["shop"]
            operator.connect(vhost="shop").close()
