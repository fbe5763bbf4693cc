"""The plugin runs on one node of two, and the queues are on the other."""

from contextlib import ExitStack, aclosing

import pytest

from leveret import Broker
from leveret.plugin import Account, Permissions
from tests.cluster.harness import SECRET, Cluster
from tests.management.client import Api

pytestmark = pytest.mark.leveret_only

LARGE = 2_000_000


async def send(request) -> "bool":
    async with request.channel() as channel:
        await channel.declare_queue("far")
        await channel.declare_exchange("in", "fanout")
        await channel.bind_queue("far", "in")
        return await channel.publish("in", "", b"x" * LARGE)


async def receive(request) -> "int":
    async with request.channel() as channel, aclosing(channel.consume("far")) as deliveries:
        delivery = await anext(deliveries)
        delivery.ack()
        return len(delivery.body)


async def let_in(credentials):
    return Account({"/": Permissions("", "", credentials.password)}, ["management"])


def setup(registry):
    registry.add_route("POST /api/send/{vhost}", send)
    registry.add_route("POST /api/receive/{vhost}", receive)
    registry.add_authenticator(let_in)


def test_channels_and_a_back_ends_users_reach_another_nodes_queue(tmp_path, install):
    install("trial", setup)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(tmp_path, size=1))
        joining = {"etcd": [cluster.etcd.url], "cluster_secret": SECRET, "cluster_port": 0}
        api = Api.of(stack.enter_context(Broker(plugins=["trial"], node_name="own", **joining)))
        api.put("queues/%2F/far", durable=True, node="n1")
        assert [api.post("send/%2F") for _ in range(2)] == [True, True]
        assert api.post("receive/%2F") == LARGE
        assert len(api.as_user("ada", "^far$").get("queues/%2F/far/messages")) == 1
        assert api.as_user("ada", "^near$").status("GET", "queues/%2F/far/messages") == 401
        assert api.as_user("ada", "^near$").get("queues")[0]["messages"] == 1
        bearer = {"Authorization": f"Bearer {api.as_user('ada', '^far$').post('token')['token']}"}
        elsewhere = Api(cluster.nodes[0].http_url)
        assert elsewhere.status("GET", "queues/%2F/far/messages", headers=bearer) == 200
        assert elsewhere.status("DELETE", "queues/%2F/far", headers=bearer) == 401
        cluster.nodes[0].kill()
        for path in ("send/%2F", "receive/%2F"):
            assert "down" in api.send("POST", path).json["reason"]
