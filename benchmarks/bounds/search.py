"""How fast a search goes through a backlog on disk, and what it costs the broker meanwhile."""

import time
from urllib.parse import urlencode

from benchmarks.bounds.features import MILLION, QUEUE, fill
from benchmarks.gauges import MB, Reading, bystander, fresh_broker, peak_memory
from benchmarks.load import Load
from tests.management.client import Api

MESSAGES = 10 * MILLION

_HEADER = b"order"
_WANTED = b"the one"
_KINDS = {"queue": {}, "stream": {"queue_type": "stream"}}
_SEARCHES = [
    {"message_id": "order-4711"},
    {"body": _WANTED.decode()},
    {"header.order": "4711"},
    {"filter": "[order] = 4711"},
]


def search():
    """A million a second is a second for each million."""
    for kind, arguments in _KINDS.items():
        what = f"10M in a {kind}"
        with fresh_broker() as broker:
            client, api = Load(broker.url), Api(broker.http_url)
            client.declare([QUEUE], **arguments)
            fill(client, _HEADER, range(MESSAGES))
            fill(client, _HEADER, [0], _WANTED)
            before = peak_memory(broker)
            for keys in _SEARCHES:
                with bystander(broker) as longest_ms:
                    began = time.monotonic()
                    answer = api.get(f"find/%2F?{urlencode(keys)}")
                    seconds = (time.monotonic() - began) / (answer["scanned"] / MILLION)
                assert answer["complete"]
                (key,) = keys
                yield Reading(f"{what}, by {key}: time for a million", seconds * 1000, "ms", 1000)
                yield Reading(f"{what}, by {key}: longest stall", longest_ms.value, "ms", 50)
            yield Reading(f"{what}: more memory", (peak_memory(broker) - before) / MB, "MB", 20)


SCENARIOS = [search]
