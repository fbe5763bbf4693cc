"""A plugin's `SystemExit`, `KeyboardInterrupt` or cancellation does not end the broker."""

import asyncio
import os
from contextlib import ExitStack

import pytest
from pika.exceptions import ChannelClosedByBroker

from leveret import Broker
from leveret.plugin import ExchangeType, RefusalError
from tests.cluster.harness import SECRET, Cluster
from tests.management.client import Api
from tests.server.plugins.lines import Lines
from tests.server.plugins.test_protocols import REQUEUED, Raw, serving
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def throw(error):
    raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, BaseException])
def test_no_exception_escapes_a_call_into_the_plugin(start, open_channel, error):
    async def fail(_):
        raise error

    class Failing(ExchangeType):
        def route(self, message):
            raise error

    def setup(registry):
        registry.add_service(fail)
        registry.add_route("GET /api/failing", fail)
        registry.add_authenticator(fail)
        registry.add_stream_protocol("trial", fail)
        registry.add_exchange_type("x-failing", Failing)
        registry.on_start(lambda runtime: runtime.guard(lambda: throw(error)))

    broker = start(setup, {"port": 0})
    api, channel = Api.of(broker), open_channel(broker)
    assert api.status("GET", "failing") == 500
    assert api.as_user("ada").status("GET", "overview") == 401
    with Lines(broker.ports["trial"]) as client:
        assert client.read() is None
    channel.exchange_declare("x", "x-failing")
    with pytest.raises(ChannelClosedByBroker, match="failed to route"):
        channel.basic_publish("x", "", b"")
    assert api.get("plugins")[0]["faults"] == 6


@pytest.mark.parametrize("failing", ["feed", "deliver"])
def test_an_interrupt_in_a_protocol_loses_no_message(start, failing):
    class Interrupted(Raw):
        def _check(self, method):
            if method in self._failing:
                raise KeyboardInterrupt

    broker, _, control = serving(start, lambda r: r.add_protocol("trial", Interrupted))
    with Lines(broker.ports["trial"]) as client:
        assert client.ask(failing) is None
    assert control.queue("q") == REQUEUED


async def leave_by_a_task_and_a_callback(request):
    async def leave():
        raise KeyboardInterrupt

    asyncio.get_running_loop().call_soon(throw, SystemExit)
    await asyncio.create_task(leave())


def add_leaving_route(registry):
    registry.add_route("GET /api/leaving", leave_by_a_task_and_a_callback)


def test_a_plugins_own_task_does_not_end_an_embedded_broker(start, caplog):
    api = Api.of(start(add_leaving_route))
    assert [api.status("GET", path) for path in ("leaving", "overview")] == [500, 200]
    assert "raised SystemExit, and the broker goes on" in caplog.text


def test_a_plugins_own_task_does_not_end_the_process(install, tmp_path, monkeypatch, request):
    install("trial", f"{__name__}:add_leaving_route")
    for folder in (tmp_path / "site-trial", request.config.rootpath):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    with BrokerProcess(tmp_path / "data", plugins="trial") as broker:
        api = Api.of(broker)
        assert [api.status("GET", path) for path in ("leaving", "overview")] == [500, 200]
    assert "Stopped cleanly" in broker.log()


def test_a_fault_in_a_call_from_another_node_refuses_that_call(tmp_path, install, caplog):
    refusals = []

    async def fail_later(node, message):
        raise KeyboardInterrupt

    def prepare(runtime):
        runtime.peers.handle("now", int, lambda *_: throw(SystemExit))
        runtime.peers.handle("later", int, fail_later)
        runtime.peers.spawn(asyncio.Event().wait())

    async def call_the_first(runtime):
        for node in runtime.peers.reachable():
            for topic in ("now", "later"):
                try:
                    await runtime.peers.call(node, topic, 1, int)
                except RefusalError as refusal:
                    refusals.append(refusal.detail)

    install("trial", lambda r: (r.on_start(prepare), r.add_service(call_the_first)))
    with ExitStack() as stack:
        etcd = stack.enter_context(Cluster(tmp_path, size=0)).etcd
        joining = {"etcd": [etcd.url], "cluster_secret": SECRET, "cluster_port": 0}
        for name in "ab":
            stack.enter_context(Broker(plugins=["trial"], node_name=name, **joining))
        wait_until(lambda: len(refusals) == 2)
    assert refusals == ["a fault in a plugin on node 'a'; see its log"] * 2
    assert "CancelledError" not in caplog.text
