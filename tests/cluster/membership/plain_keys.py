"""The keys in etcd of a cluster of format 1, whose values are all plain.

Running this module with such a release on the path wrote `plain_keys.json`. Do not regenerate it.
"""

import base64
import hashlib
import json
import tempfile
from pathlib import Path

from tests.cluster.clients import api_of
from tests.cluster.harness import Cluster

PREFIX = "/leveret/default/"
ANN_HASH = base64.b64encode(b"salt" + hashlib.sha256(b"salt" + b"ann's password").digest()).decode()
SHOVEL_PASSWORD = "the-shovels-password"
SHOVEL = {
    "src-uri": f"amqp://remote:{SHOVEL_PASSWORD}@127.0.0.1:1",
    "src-queue": "from",
    "dest-uri": "amqp://",
    "dest-queue": "to",
    "dest-predeclared": True,
    "reconnect-delay": 3600,
}

_PATH = Path(__file__).with_suffix(".json")


def define(api):
    """Create one definition of each kind that is encrypted."""
    api.put("users/ann", password_hash=ANN_HASH, tags="administrator")
    api.put("permissions/%2F/ann", configure="^ann", write=".*", read=".*")
    api.put("topic-permissions/%2F/ann", exchange="amq.topic", write="^ann", read="^ann")
    api.put("policies/%2F/short", pattern="^short", definition={"max-length": 5})
    api.put("parameters/shovel/%2F/remote", value=SHOVEL)
    assert api.status("POST", "bindings/%2F/e/amq.topic/e/amq.fanout", {"routing_key": "#"}) == 201


def kept_keys():
    return {key: base64.b64decode(value) for key, value in json.loads(_PATH.read_text()).items()}


def put_keys(etcd, values):
    """Write the values to etcd in one revision."""
    puts = [{"key": (PREFIX + key).encode(), "value": value} for key, value in values.items()]
    etcd.ask("kv/txn", success=[{"request_put": put} for put in puts])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), size=2) as cluster:
        define(api_of(cluster.nodes[0]))
        for node in cluster.nodes:
            node.stop()
        values = {key: base64.b64encode(raw).decode() for key, raw in cluster.etcd.values().items()}
    _PATH.write_text(json.dumps(values, indent=1) + "\n")
