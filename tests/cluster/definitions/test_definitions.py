"""Definitions are changed on one node, and in force on all."""

from functools import partial

import pytest
from pika import spec

from tests.cluster.clients import DELAYED, api_of, at_once, code_of, durable, fresh, refused
from tests.cluster.harness import Cluster
from tests.support.messaging import (
    HOUR_MS,
    Inbox,
    drain,
    exchange_exists,
    is_routed,
    publish,
    queue_exists,
    reject_next,
)
from tests.support.waiting import wait_until
from tests.support.wire import method_frame

pytestmark = pytest.mark.leveret_only

ALL = {"configure": ".*", "write": ".*", "read": ".*"}
BALANCED = {"x-queue-leader-locator": "balanced"}
KINDS = {
    "durable": {"durable": True},
    "transient": {},
    "auto-delete": {"auto_delete": True},
    "durable auto-delete": {"durable": True, "auto_delete": True},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("definitions"), password_hashing="sha256") as cluster:
        yield cluster


@pytest.fixture
def nodes(cluster):
    return cluster.nodes


def exported(node):
    """Return a sorted export, plus the operator policies and limits that an export lacks."""
    api = api_of(node)
    lists = {key: value for key, value in api.get("definitions").items() if type(value) is list}
    lists |= {path: api.get(path) for path in ("operator-policies", "vhost-limits", "user-limits")}
    return {key: sorted(map(repr, value)) for key, value in lists.items()}


def new_vhost(node, name=None):
    name = name or fresh()
    api_of(node).put(f"vhosts/{name}")
    return name


def keys_of(cluster, text):
    return [key for key in cluster.etcd.values() if text in key]


def owner_nodes_of(nodes, vhost):
    return [queue["node"] for queue in api_of(nodes[0]).get(f"queues/{vhost}")]


def additions(vhost, user, level):
    """Return API paths and their bodies. Every value that can change depends on the level."""
    rights = {"write": f".{{0,{level}}}", "read": ".*"}
    policy = {"pattern": "^q$", "definition": {"max-length": level}}
    return {
        f"vhosts/{vhost}": {"description": f"level {level}"},
        f"users/{user}": {"password": f"secret{level}", "tags": "management"},
        f"permissions/{vhost}/{user}": {"configure": ".*", **rights},
        f"topic-permissions/{vhost}/{user}": {"exchange": "amq.topic", **rights},
        f"policies/{vhost}/p": policy,
        f"operator-policies/{vhost}/p": policy,
        f"vhost-limits/{vhost}/max-queues": {"value": level},
        f"user-limits/{user}/max-channels": {"value": level},
        f"global-parameters/{vhost}": {"value": level},
        f"queues/{vhost}/q": {"durable": True},
        f"exchanges/{vhost}/x": {"type": "fanout", "durable": True},
    }


def test_every_kind_is_added_changed_and_deleted_on_all_nodes_at_once(cluster, nodes):
    vhost, user = fresh(), fresh()
    original = exported(nodes[0])
    steps = [
        partial(lambda path, body, api: api.put(path, **body), *each)
        for each in [
            *additions(vhost, user, 5).items(),
            *list(additions(vhost, user, 6).items())[:-2],
        ]
    ]
    steps += [lambda api, to=to: api.post(f"bindings/{vhost}/e/x/{to}") for to in ("q/q", "e/x")]
    steps += [
        lambda api, path=path: api.delete(path) for path in reversed(additions(vhost, user, 0))
    ]
    for number, step in enumerate(steps):
        before = exported(nodes[(number + 1) % 3])
        step(api_of(nodes[number % 3]))
        after = exported(nodes[(number + 1) % 3])
        assert before != after == exported(nodes[(number + 2) % 3]), number

    assert exported(nodes[0]) == original
    wait_until(
        lambda: keys_of(cluster, vhost) + keys_of(cluster, user) + keys_of(cluster, "drop/") == []
    )


def test_a_node_that_was_down_catches_up_before_it_serves(nodes, on):
    first, _, absent = nodes
    api, there = api_of(first), api_of(absent)
    changed, deleted, replaced, added = (fresh() for _ in range(4))
    for vhost in (changed, deleted, replaced):
        for path, body in additions(vhost, vhost, 5).items():
            there.put(path, **body)
        there.post(f"bindings/{vhost}/e/x/q/q")
        there.publish(vhost, "q", "kept", delivery_mode=2)
    channel = on(first)
    queue = durable(channel)
    channel.queue_bind(queue, "amq.direct", "old")
    absent.kill()

    for vhost in (deleted, replaced):
        api.delete(f"vhosts/{vhost}")
        api.delete(f"users/{vhost}")
    for vhost in (changed, replaced, added):
        for path, body in additions(vhost, vhost, 6).items():
            if vhost != changed or not path.startswith("queues"):
                api.put(path, **body)
    api.delete(f"exchanges/{changed}/x")
    channel.queue_delete(queue)
    channel.queue_declare(queue, durable=True)
    channel.queue_bind(queue, "amq.direct", "new")
    temporary = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(temporary, "amq.direct", temporary)
    absent.start()

    assert exported(absent) == exported(first)
    there = api_of(absent)
    assert there.as_user(changed, "secret6").get("whoami")["name"] == changed
    assert there.as_user(changed, "secret5").status("GET", "whoami") == 401
    assert [message["payload"] for message in there.take(changed, "q")] == ["kept"]
    assert there.take(replaced, "q") == []
    routes = [is_routed(on(absent), key, "amq.direct") for key in ("old", "new", temporary)]
    assert routes == [False, True, True]


def test_rights_that_are_taken_away_end_connections_on_other_nodes(nodes, on):
    api, user = api_of(nodes[0]), fresh()
    api.put(f"users/{user}", password="secret", tags="")
    api.put(f"permissions/%2F/{user}", **ALL)
    url = nodes[1].url.replace("guest:guest", f"{user}:secret")
    publisher, idle = on.wire(nodes[1], url), on.wire(nodes[1], url)

    api.put(f"permissions/%2F/{user}", **ALL | {"write": "^$"})
    publisher.publish("anything")
    assert publisher.read_close(spec.Channel).code == 403
    api.delete(f"users/{user}")
    assert idle.read_close().code == 320


@pytest.mark.parametrize("kind", ["durable", "transient"])
def test_a_binding_routes_the_very_next_publish_on_another_node(nodes, on, kind):
    channels = [on(node) for node in nodes]
    queue = channels[0].queue_declare(fresh(), **KINDS[kind]).method.queue
    for number in range(30):
        binder, publisher = channels[number % 3], channels[(number + 1 + number // 3 % 2) % 3]
        binder.queue_bind(queue, "amq.direct", queue)
        assert is_routed(publisher, queue, "amq.direct")
        binder.queue_unbind(queue, "amq.direct", queue)
        assert not is_routed(publisher, queue, "amq.direct")
    assert len(drain(channels[1], queue)) == 30


@pytest.mark.parametrize("arguments", [None, BALANCED], ids=["local", "balanced"])
@pytest.mark.parametrize("kind", ["durable", "transient"])
def test_racing_declares_and_deletes_are_about_one_queue(cluster, nodes, on, kind, arguments):
    channels, queue = [on(node) for node in nodes], fresh()

    def declare_and_publish(channel):
        channel.queue_declare(queue, arguments=arguments, **KINDS[kind])
        publish(channel, queue, b"", mandatory=True)

    for _ in range(10):
        at_once(*[partial(declare_and_publish, channel) for channel in channels])
        deletions = at_once(*[partial(channel.queue_delete, queue) for channel in channels])
        assert sorted(each.method.message_count for each in deletions) == [0, 0, 3]
        assert not any(is_routed(channel, queue) for channel in channels)
    wait_until(lambda: not keys_of(cluster, queue))


def test_of_racing_declares_that_differ_one_wins(nodes, on):
    def codes(calls):
        return sorted(at_once(*[partial(code_of, call) for call in calls]), key=str)

    connections = [on(node).connection for node in nodes]
    for _ in range(5):
        name = fresh()
        channels = [connection.channel() for connection in connections]
        kinds = zip(channels, KINDS.values(), strict=False)
        assert codes([partial(c.queue_declare, name, **k) for c, k in kinds]) == [406, 406, None]
        channels = [connection.channel() for connection in connections]
        kinds = zip(channels, ("direct", "topic", "fanout"), strict=True)
        assert codes([partial(c.exchange_declare, name, k) for c, k in kinds]) == [406, 406, None]
        channels, name = [connection.channel() for connection in connections], fresh()
        exclusives = [partial(c.queue_declare, name, exclusive=True) for c in channels]
        assert codes(exclusives) == [405, 405, None]


@pytest.mark.parametrize(("kind", "spread"), [("durable", 3), ("transient", 1)])
def test_racing_declares_do_not_pass_the_limit_on_queues(nodes, kind, spread):
    api, vhost = api_of(nodes[0]), fresh()
    api.put(f"vhosts/{vhost}")
    api.put(f"vhost-limits/{vhost}/max-queues", value=4)

    def declare(number):
        through = api_of(nodes[number % spread])
        return through.status("PUT", f"queues/{vhost}/{number}", KINDS[kind])

    statuses = at_once(*[partial(declare, number) for number in range(18)])

    assert sorted(statuses) == [201] * 4 + [400] * 14
    assert len(api.get(f"queues/{vhost}")) == 4
    api.delete(f"vhosts/{vhost}")


@pytest.mark.parametrize("kind", ["durable", "transient"])
def test_a_bind_that_races_an_auto_delete_holds_or_is_refused(nodes, on, kind):
    leaver, comer, publisher = (on(node).connection for node in nodes)
    old, new = (c.channel().queue_declare("", **KINDS[kind]).method.queue for c in (leaver, comer))
    leaving, publishing = leaver.channel(), publisher.channel()
    publishing.confirm_delivery()
    for _ in range(20):
        exchange = fresh()
        leaving.exchange_declare(exchange, "fanout", auto_delete=True)
        leaving.queue_bind(old, exchange)
        bind = partial(code_of, partial(comer.channel().queue_bind, new, exchange))
        _, code = at_once(partial(leaving.queue_unbind, old, exchange), bind)
        if code is None:
            assert is_routed(publishing, "", exchange)
            leaving.queue_unbind(new, exchange)
        assert code in (None, 404)
        assert not exchange_exists(publisher, exchange)


@pytest.mark.parametrize("kind", ["auto-delete", "durable auto-delete"])
def test_an_auto_delete_queue_goes_with_its_last_consumer_anywhere(nodes, on, kind):
    owner, *others = [on(node) for node in nodes]
    queue, exchange = owner.queue_declare(fresh(), **KINDS[kind]).method.queue, fresh()
    owner.exchange_declare(exchange, auto_delete=True)
    owner.queue_bind(queue, exchange)
    at_once(*[Inbox(channel, queue).cancel for channel in others])

    for channel in (owner, *others):
        assert not queue_exists(channel.connection, queue)
        assert not exchange_exists(channel.connection, exchange)


def test_a_queue_that_expires_at_once_can_still_be_declared(nodes, on):
    channel = on(nodes[0])
    for kind in ("durable", "transient"):
        for locator in ({}, BALANCED):
            queue = fresh()
            channel.queue_declare(queue, arguments={"x-expires": 1} | locator, **KINDS[kind])
            wait_until(lambda queue=queue: not is_routed(channel, queue))


def test_a_delayed_exchange_with_messages_on_another_node_is_in_use(nodes, on):
    owner, exchange = on(nodes[0]), fresh()
    owner.exchange_declare(exchange, **DELAYED)
    publish(owner, "", b"waits", exchange=exchange, headers={"x-delay": HOUR_MS})

    with refused(406, "in use"):
        on(nodes[1]).exchange_delete(exchange, if_unused=True)
    on(nodes[1]).exchange_delete(exchange)
    assert not exchange_exists(owner.connection, exchange)


def test_a_queue_lives_where_its_locator_says(nodes):
    api, vhost = api_of(nodes[1]), new_vhost(nodes[1])
    local = [{"name": f"a{n}", "durable": n % 2 == 0} for n in range(100)]
    api.post(f"definitions/{vhost}", queues=local)
    api.put(f"policies/{vhost}/p", pattern="^[cd]", definition={"queue-leader-locator": "balanced"})
    api.put(f"queues/{vhost}/b", durable=True, arguments=BALANCED)
    api.put(f"queues/{vhost}/c", durable=False)
    api.put(f"queues/{vhost}/d", arguments={"x-queue-leader-locator": "client-local"})

    *plain, by_argument, by_policy, overridden = owner_nodes_of(nodes, vhost)
    assert {*plain, overridden} == {"n2"}
    assert "n2" not in (by_argument, by_policy)
    api.delete(f"vhosts/{vhost}")


def test_a_queue_that_is_deleted_with_dead_letters_to_park_does_not_hold_up_its_name(nodes, on):
    owner, other = on(nodes[0]), on(nodes[1])
    queue = durable(owner, {"x-dead-letter-exchange": "missing"})
    publish(owner, queue, b"parked")
    reject_next(owner, queue)
    owner.queue_delete(queue)
    other.queue_declare(queue, durable=True)

    assert drain(other, "leveret.parked") == [b"parked"]


def test_odd_definitions_stop_no_node(nodes, on):
    api, wire = api_of(nodes[0]), on.wire(nodes[0])
    policy = {"pattern": "^$", "definition": {"max-length": 1 << 70}}
    assert api.status("PUT", "policies/%2F/huge", policy) == 400
    queue = wire.declare_queue()
    wire.cast(1, spec.Queue.Bind(queue=queue, exchange="amq.direct", routing_key=b"\xff\xfe"))
    assert wire.read_close().code == 501

    channel, name = on(nodes[0]), "/%\u00e9 " * 50
    channel.queue_declare(name, durable=True)
    channel.queue_bind(name, "amq.direct", name, {"large": "x" * 100_000})
    assert is_routed(on(nodes[1]), name, "amq.direct")
    channel.queue_delete(name)


def test_ten_thousand_transient_queues_cost_no_write_to_etcd(cluster, nodes, on):
    vhost = new_vhost(nodes[0])
    wait_until(lambda: not keys_of(cluster, "drop/"))
    before, channels = cluster.etcd.written_at(), range(1, 251)
    declares = [method_frame(number, spec.Queue.Declare(exclusive=True)) for number in channels]
    for node in (*nodes, nodes[0]):
        wire = on.wire(node, node.url + vhost)
        for number in channels[1:]:
            wire.open_channel(number)
        wire.send(*declares * 10)
        names = [wire.expect(spec.Queue.DeclareOk).queue for _ in range(10 * len(channels))]
        wire.call(1, spec.Queue.Bind(queue=names[-1], exchange="amq.fanout"))
        assert all(api_of(other).publish(vhost, "", exchange="amq.fanout") for other in nodes)
        wire.call(0, spec.Connection.Close(200, "", 0, 0))

    wait_until(lambda: not any(api_of(node).get(f"queues/{vhost}") for node in nodes))
    assert cluster.etcd.written_at() == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_declare_that_waits_for_the_cluster_is_counted_once(nodes, on, kind):
    def count():
        metrics = api_of(nodes[0]).get("overview")
        return metrics["churn_rates"]["queue_declared"]

    channel, before = on(nodes[0]), count()
    channel.queue_declare(fresh(), **KINDS[kind])
    assert count() == before + 1


def test_ten_thousand_queues_are_imported_in_few_writes(cluster, nodes):
    api, vhost = api_of(nodes[0]), new_vhost(nodes[0])
    names = [f"q{number}" for number in range(10_000)]
    binding = {"source": "amq.direct", "destination_type": "queue"}
    revision = cluster.etcd.revision()
    for start in range(0, len(names), 2500):
        some = names[start : start + 2500]
        api.post(
            f"definitions/{vhost}",
            queues=[{"name": name, "durable": True} for name in some],
            bindings=[binding | {"destination": name, "routing_key": name} for name in some[-100:]],
        )

    assert cluster.etcd.revision() - revision < len(names) // 4
    assert api_of(nodes[2]).publish(vhost, names[-1], exchange="amq.direct")
    assert api_of(nodes[1]).get(f"queues/{vhost}?page=1&page_size=1")["total_count"] == len(names)
    api_of(nodes[1]).delete(f"vhosts/{vhost}")
    assert not keys_of(cluster, vhost)
