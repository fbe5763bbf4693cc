"""A plugin's HTTP routes, services and channels."""

import asyncio
import sys
from dataclasses import dataclass

import pytest

from leveret import Broker
from leveret.embedding import BrokerControl, QueueState
from leveret.plugin import RefusalError
from leveret.runtime.future import Future
from tests.management.client import Api
from tests.management.health.outputs import conditions
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@dataclass
class Note:
    queue: str
    text: str


async def post_note(request, body: "Note") -> "dict[str, bool]":
    """Leave a note."""
    async with request.channel() as channel:
        return {"routed": await channel.publish("", body.queue, body.text.encode())}


async def echo(request):
    return dict(request.query)


async def fail(request) -> None:
    sys.exit("a secret")


def add_routes(registry):
    registry.add_route("POST /api/notes/{vhost}", post_note, "management")
    registry.add_route("POST /api/notes", post_note, "management")
    registry.add_route("GET /api/echo", echo, "anyone", query=["word"])
    registry.add_route("DELETE /api/notes", fail)


def test_a_route_is_checked_and_described_like_the_others(start):
    api = Api.of(start(add_routes, password_hashing="sha256"))
    api.put("queues/%2F/q")
    api.put("users/ada", password="secret", tags="management")
    note, ada = {"queue": "q", "text": "hello"}, api.as_user("ada")
    assert api.post("notes/%2F", **note) == {"routed": True}
    assert api.status("POST", "notes/%2F", {"queue": 1}) == 400
    assert api.status("POST", "notes/missing", note) == 404
    assert api.anonymous().status("POST", "notes/%2F", note) == 401
    assert ada.status("POST", "notes/%2F", note) == 401
    api.put("permissions/%2F/ada", configure="", write="", read="")
    assert "access to exchange" in ada.send("POST", "notes/%2F", note).json["reason"]
    assert ada.status("DELETE", "notes") == 401
    assert [item["payload"] for item in api.take("%2F", "q")] == ["hello"]
    assert api.anonymous().get("echo?word=hi") == {"word": "hi"}
    paths = api.get("openapi.json")["paths"]
    assert paths["/api/notes/{vhost}"]["post"]["summary"] == "Leave a note."
    assert "word" in str(paths["/api/echo"]["get"]["parameters"])


def test_a_path_without_a_vhost_gives_a_channel_in_the_usual_one(start):
    api = Api.of(start(add_routes))
    api.put("queues/%2F/q")
    assert api.post("notes", queue="q", text="hello") == {"routed": True}


def test_a_fault_fails_that_request(start, caplog):
    api = Api.of(start(add_routes))
    assert api.send("DELETE", "notes").refusal == (500, "See the broker's log")
    assert api.get("plugins")[0]["faults"] == 1
    assert "The plugin 'trial' failed to answer DELETE /api/notes" in caplog.text


def test_a_service_that_fails_ends_alone_and_requeues_its_messages(start, open_channel):
    async def fragile(runtime):
        async with runtime.channel() as channel:
            await channel.declare_queue("q")
            async for _ in channel.consume("q"):
                raise ZeroDivisionError

    broker = start(lambda registry: registry.add_service(fragile))
    channel = open_channel(broker)
    channel.queue_declare("q", durable=True)
    channel.basic_publish("", "q", b"m")
    wait_until(lambda: Api(broker.http_url).get("plugins")[0]["services_failed"] == 1)
    assert conditions(broker)["plugin_failed"]["detail"] == "'trial'"
    assert BrokerControl(broker).queue("q") == QueueState(ready=1, unacked=0, consumers=0)


def test_waiting_for_what_has_failed_already_raises(start):
    async def wait_late(runtime):
        failed = Future()
        failed.fail(ZeroDivisionError())
        await runtime.wait(failed)

    broker = start(lambda registry: registry.add_service(wait_late))
    assert Api(broker.http_url).get("plugins")[0]["services_failed"] == 1


def test_awaiting_what_was_cancelled_is_a_fault(start):
    async def await_cancelled(request):
        lookup = asyncio.Future()
        lookup.cancel()
        await lookup

    def setup(registry):
        registry.add_service(await_cancelled)
        registry.add_route("GET /api/lookup", await_cancelled)

    api = Api.of(start(setup))
    assert api.status("GET", "lookup") == 500
    assert [(item["faults"], item["services_failed"]) for item in api.get("plugins")] == [(2, 1)]


def test_a_guarded_callback_fails_alone(start):
    def prepare(runtime):
        runtime.broker.scheduler.sleep(60_000).then(lambda: runtime.guard(lambda: 1 / 0))

    broker = start(lambda registry: registry.on_start(prepare))
    BrokerControl(broker).advance_clock(60)
    assert Api(broker.http_url).get("plugins")[0]["faults"] == 1


def test_a_service_is_cancelled_at_the_stop_and_may_still_publish(install, tmp_path):
    async def say_goodbye(runtime):
        async with runtime.channel() as channel:
            await channel.declare_queue("q")
            try:
                await asyncio.Event().wait()
            finally:
                await channel.publish("", "q", b"goodbye")

    install("trial", lambda registry: registry.add_service(say_goodbye))
    with Broker(data_dir=tmp_path / "data", plugins=["trial"]) as broker:
        control = BrokerControl(broker)
        wait_until(control.queues)
        control.restart()
        assert [message.body for message in control.messages("q")] == [b"goodbye"]


def test_a_channel_carries_any_size_and_outlives_a_refusal(start):
    bodies, seen = [b"", b"small", bytes(range(256)) * 12_000], []

    async def work(runtime):
        async with runtime.channel() as channel:
            with pytest.raises(RefusalError, match="NOT_FOUND"):
                await channel.publish("missing", "", b"")
            seen.append(await channel.publish("", "q", b"unroutable"))
            await channel.declare_queue("q")
            for body in bodies:
                await channel.publish("", "q", body, headers={"n": len(body)}, timestamp=7)
            async for delivery in channel.consume("q", prefetch=1):
                if delivery.redelivered:
                    seen.append((delivery.body, delivery.message.properties))
                    delivery.ack()
                else:
                    delivery.reject(requeue=True)
            seen.append("ended")

    broker = start(lambda registry: registry.add_service(work))
    wait_until(lambda: len(seen) == 4)
    Api(broker.http_url).delete("queues/%2F/q")
    wait_until(lambda: len(seen) == 5)
    properties = {"delivery_mode": 2, "timestamp": 7}
    taken = [(body, properties | {"headers": {"n": len(body)}}) for body in bodies]
    assert seen == [False, *taken, "ended"]
