"""Checkpoints, and starts after a stop or a kill."""

import time

from benchmarks.growth.administration import definitions_of
from benchmarks.growth.rig import FIXED, message

_CHECKPOINT_SECONDS = 2.5  # By then an idle broker has checkpointed a journal of 256 KiB or more.
_MESSAGES_PER_CHECKPOINT = 3000


def _restarts(rig):
    rig.measure_restart("start after a kill", rig.broker.kill)
    rig.measure_restart("stop and start", rig.broker.stop)


def stored_definitions(rig, size):
    client = rig.connect()
    client.declare(["q"])
    bindings = [
        {"vhost": "/", "source": "amq.direct", "destination": "q", "destination_type": "queue"}
        | {"routing_key": str(number)}
        for number in range(5 * size)
    ]
    rig.api("POST", "/api/definitions", {"bindings": bindings})
    time.sleep(_CHECKPOINT_SECONDS)
    with rig.measure("a checkpoint beside them", FIXED):
        client.send_all([message("q", persistent=True)] * _MESSAGES_PER_CHECKPOINT)
        time.sleep(_CHECKPOINT_SECONDS)
    rig.api("POST", "/api/definitions", definitions_of("v", size))
    _restarts(rig)


def stored_messages(rig, size):
    client = rig.connect()
    client.declare(["q"])
    client.send_all([message("q", persistent=True)] * size)
    client.wait_until_durable("q")
    _restarts(rig)
    with rig.measure("two idle seconds", FIXED):
        time.sleep(2)


SCENARIOS = {
    "stored-definitions": (stored_definitions, 2000),
    "stored-messages": (stored_messages, 100_000),
}
