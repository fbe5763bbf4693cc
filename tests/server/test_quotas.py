"""A disk quota is a full disk, whichever file meets it first."""

import pytest

from tests.support.messaging import numbered
from tests.support.running import KIB, MIB, Publisher, bodies_in, fill, padded
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

BLOCKED = "publishers are blocked, consumers go on"


def test_a_quota_that_the_catalog_meets_blocks_publishers_until_there_is_room(faults, start):
    broker = start()
    fill(broker, "other", numbered(3))
    bodies = padded(100, 4 * KIB)  # Enough for a checkpoint, once the journal is quiet.

    faults.set("catalog_quota")
    fill(broker, "q", bodies)
    wait_until(lambda: BLOCKED in broker.log() or "Error" in broker.log())

    assert bodies_in(broker, "other") == numbered(3)
    faults.clear("catalog_quota")
    fill(broker, "q", [b"later"])
    assert bodies_in(broker.restart("stop"), "q") == [*bodies, b"later"]


def test_a_kill_while_the_catalog_is_over_quota_loses_nothing(faults, start):
    broker = start()
    bodies = padded(100, 4 * KIB)
    faults.set("catalog_quota")
    fill(broker, "q", bodies)
    wait_until(lambda: BLOCKED in broker.log())

    broker.kill()
    faults.clear("catalog_quota")

    assert bodies_in(broker.start(), "q") == bodies


def test_a_catalog_on_a_failing_disk_still_stops_the_broker(faults, start):
    broker = start()
    bodies = padded(100, 4 * KIB)
    faults.set("unwritable")
    fill(broker, "q", bodies)
    wait_until(lambda: "Error: could not write" in broker.log())

    broker.kill()
    faults.clear("unwritable")

    assert BLOCKED not in broker.log()
    assert bodies_in(broker.start(), "q") == bodies


@pytest.mark.parametrize("size", [4 * KIB, 2 * MIB], ids=["journal and segments", "body files"])
def test_publishes_wait_for_a_quota_to_be_raised(faults, start, size):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(4 * MIB // size, size)
    before, during = bodies[: len(bodies) // 2], bodies[len(bodies) // 2 :]
    fill(broker, "q", before)
    publisher = Publisher(broker)

    faults.set("quota")
    publisher.send("q", during)
    publisher.wait_for_alarm("low on disk")

    faults.clear("quota")
    publisher.wait_for_confirms()
    assert bodies_in(broker.restart("kill"), "q") == bodies
