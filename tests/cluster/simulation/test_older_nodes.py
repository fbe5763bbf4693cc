"""Requests that only pass between this release and 0.1, while a cluster is being upgraded."""

import pytest
from pika import spec

from leveret.broker.errors import RefusalError
from leveret.broker.records import PermissionRecord, PolicyRecord, TopicPermissionRecord
from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.test_found_failures import Script, play

pytestmark = pytest.mark.leveret_only


def test_an_unused_delayed_exchange_is_deleted_by_asking_its_owner_for_a_count():
    """Release 0.1 asks for a count and can give one, but cannot be asked to delete the exchange."""

    class OlderOwner(Script):
        async def run(self):
            owner, other = self.world.nodes["a"], self.world.nodes["b"]
            del owner._process.cluster.members._link_context.topics["exchange.delete_unused"]
            options = {"durable": True, "arguments": {"x-delayed-type": "direct"}}
            with Connection(self.world, owner, "script", lambda *_: None) as connection:
                for name in ("unused", "used"):
                    declare = spec.Exchange.Declare(0, name, "x-delayed-message", **options)
                    await connection.call(declare)
                await connection.call(spec.Tx.Select())
                delayed = spec.BasicProperties(headers={"x-delay": 600_000})
                connection.publish("used", "", delayed, b"body")
                await connection.call(spec.Tx.Commit())

            with Connection(self.world, other, "script") as connection:
                await connection.call(spec.Exchange.Delete(0, "unused", if_unused=True))
                with pytest.raises(ClosedError, match=r"406 .* in use"):
                    await connection.call(spec.Exchange.Delete(0, "used", if_unused=True))
            exchanges = owner._process.broker.vhosts["/"].exchanges
            assert exchanges.keys() & {"unused", "used"} == {"used"}

    play(OlderOwner)


def test_a_filter_that_an_older_node_would_ignore_is_refused():
    class OlderOwner(Script):
        async def run(self):
            owner, other = self.world.nodes["a"], self.world.nodes["b"]
            with Connection(self.world, owner, "script") as connection:
                await connection.call(spec.Queue.Declare(0, "q", durable=True))
            clocks = other._process.broker.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            clocks.note_outdated("a")
            for method, problem in (
                (spec.Basic.Consume(0, "q", arguments={"x-sql-filter": "a"}), "yet to be upgraded"),
                (spec.Queue.Declare(0, "r", arguments={"x-admit-sql-filter": "a"}), "every member"),
            ):
                with (
                    Connection(self.world, other, "script") as connection,
                    pytest.raises(ClosedError, match=problem),
                ):
                    await connection.call(method)
            clocks.may_be_outdated = real
            with Connection(self.world, owner, "script") as connection:
                await connection.call(spec.Queue.Delete(0, "q"))

    play(OlderOwner)


def test_a_quorum_queue_stores_nothing_new_while_an_older_node_may_lead_it():
    """Release 0.1 serves only the main subqueue, misreads failures, and stops at new keys."""

    class OlderMember(Script):
        async def run(self):
            node = self.world.nodes["a"]
            broker = node._process.broker
            arguments = {"x-queue-type": "quorum", "x-dead-letter-exchange": "nowhere"}
            clocks = broker.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            got = []
            with Connection(self.world, node, "script", lambda *event: got.append(event)) as client:
                await client.call(spec.Queue.Declare(0, "q", durable=True, arguments=arguments))
                await client.call(spec.Tx.Select())

                async def publish(*priorities):
                    for priority in priorities:
                        client.publish("", "q", spec.BasicProperties(priority=priority), b"body")
                    await client.call(spec.Tx.Commit())

                policy = PolicyRecord(0, "/", "p", True, "q", "queues", 0, {"consumer-timeout": 1})
                with pytest.raises(RefusalError, match="until every member"):
                    broker.put_definition(policy)
                await publish(1, 9)
                client.send(
                    spec.Basic.Reject((await client.call(spec.Basic.Get(0, "q"))).delivery_tag)
                )
                await client.call(spec.Tx.Commit())
                [subqueue] = broker.vhosts["/"].queues["q"].backlog.subqueues.values()
                assert not any(entry.failure_count() for entry in subqueue.all_in_memory())
                clocks.may_be_outdated = real
                await publish(0, 5)
                for _ in range(4):
                    await client.call(spec.Basic.Get(0, "q"))
                await client.call(spec.Queue.Delete(0, "q"))
            assert [properties.priority for _, properties, _ in got] == [1, 5, 9, 1, 0]

    play(OlderMember)


def test_nothing_is_defined_that_would_stop_an_older_node_or_that_it_cannot_route():
    quoted = r"^\Qa.b\E"

    class OlderMember(Script):
        async def run(self):
            node = self.world.nodes["a"]
            broker = node._process.broker
            clocks = broker.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            records = [
                PolicyRecord(0, "/", "p", False, quoted, "queues", 0, {"max-length": 1}),
                PermissionRecord(0, "guest", "/", "", "", quoted),
                TopicPermissionRecord(0, "guest", "/", "amq.topic", quoted, ""),
            ]
            for record in records:
                with pytest.raises(RefusalError, match=r"cannot quote .* until every member"):
                    broker.put_definition(record)
            broker.admin_records.require_valid(PermissionRecord(0, "guest", "/", "", "", r"\\Q"))
            for kind, arguments in (
                ("x-local-random", {}),
                ("x-delayed-message", {"x-delayed-type": "x-modulus-hash"}),
            ):
                with (
                    Connection(self.world, node, "script") as client,
                    pytest.raises(ClosedError, match=r"406 .* until every member"),
                ):
                    await client.call(spec.Exchange.Declare(0, "x", kind, arguments=arguments))
            clocks.may_be_outdated = real
            for record in records:
                broker.admin_records.require_valid(record)

    play(OlderMember)


def test_the_asking_node_emits_a_purge_and_a_deletion_for_an_older_owner():
    class OlderOwner(Script):
        async def run(self):
            owner, other = self.world.nodes["a"], self.world.nodes["b"]
            events, broker = [], other._process.broker
            with Connection(self.world, owner, "script") as client:
                await client.call(spec.Queue.Declare(0, "q", durable=True))
            clocks = broker.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            clocks.note_outdated("a")
            broker.events.listeners.append(events.append)
            with Connection(self.world, other, "script") as client:
                await client.call(spec.Tx.Select())
                for count, method in ((2, spec.Queue.Purge), (3, spec.Queue.Delete)):
                    for _ in range(count):
                        client.publish("", "q", spec.BasicProperties(), b"body")
                    await client.call(spec.Tx.Commit())
                    await client.call(method(0, "q"))
            clocks.may_be_outdated = real
            acts = [(e.action, e.actor.user, e.messages) for e in events if e.name == "q"]
            assert acts == [("queue.purged", "guest", 2), ("queue.deleted", "guest", 3)]

    play(OlderOwner)


def test_no_queue_is_moved_or_converted_while_an_older_node_may_be_a_member():
    """Release 0.1 would drop a group's destination, and ignore a queue's changed record."""

    class OlderMember(Script):
        async def run(self):
            node = self.world.nodes["a"]
            with Connection(self.world, node, "script") as client:
                await client.call(spec.Queue.Declare(0, "q", durable=True))
                clocks = node._process.broker.scheduler.peer_clocks
                real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
                for destination in ("b", None):
                    answer = await node.relocate("q", destination)
                    assert answer.endswith("until every node runs this release")
                clocks.may_be_outdated = real
                assert await node.relocate("q", "b") == "accepted"
                await client.call(spec.Queue.Delete(0, "q"))

    play(OlderMember)


def test_no_rate_pause_or_limit_is_set_that_an_older_node_would_ignore():
    class OlderMember(Script):
        async def run(self):
            node = self.world.nodes["a"]
            broker = node._process.broker
            with Connection(self.world, node, "script") as client:
                await client.call(spec.Queue.Declare(0, "q", durable=True))
                clocks = broker.scheduler.peer_clocks
                real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
                assert await node.set_paused("q", True) is False
                await node.limit_vhost(stored_bytes_max=1)
                await node.set_policy("q", {"delivery-rate": 1})
                vhost = broker.vhosts["/"]
                assert (vhost.record.stored_bytes_max, vhost.queues["q"].throttle) == (-1, None)
                with pytest.raises(ClosedError, match="every member"):
                    await client.call(spec.Queue.Declare(0, "r", arguments={"x-delivery-rate": 1}))
            clocks.may_be_outdated = real
            with Connection(self.world, node, "script") as client:
                await client.call(spec.Queue.Delete(0, "q"))

    play(OlderMember)
