"""Searches, and acts on the matches, in a `Pair`. The others must keep their order and flags."""

from dataclasses import replace

from leveret.broker.inspection.browse import Browse
from leveret.broker.inspection.copy import Copy
from leveret.broker.inspection.move import Move
from leveret.broker.inspection.removal import Removal
from leveret.broker.inspection.search.queue_search import visit_matches
from leveret.broker.inspection.search.where import parse_where
from leveret.broker.session.client import Client
from leveret.message.properties import MESSAGE_ID, Properties
from tests.broker.queue.model.pair import DEAD, WORK


def search(pair, divisor):
    """Check what a search for the multiples of a number finds, and return the handles by id."""
    queue, plain, found = _queue(pair), pair.plain, {}

    async def add(match):
        assert found.setdefault(_id(match.message), match) is match
        return True

    where = parse_where({"filter": f"id % {divisor} = 0", "state": "ready,unacked,parked"}, 0)
    _finish(pair, queue.scheduler.spawn(visit_matches(queue, where, add)))
    states = {"ready": plain.ready, "unacked": plain.unacked.values(), "parked": plain.held}
    assert {number: match.state for number, match in found.items()} == {
        item.id: state for state, items in states.items() for item in items if not item.id % divisor
    }
    return {number: str(match.handle(queue)) for number, match in found.items()}


def browse(pair, offset):
    listing = Browse(_queue(pair), offset, 3, 0)
    _finish(pair, listing.done)
    expected = [item.id for item in pair.plain.ready[offset : offset + 3]]
    assert [_id(each.message) for each in listing.found] == expected


def remove(pair, handles, divisor):
    removal = Removal(_queue(pair), parse_where({"filter": f"id % {divisor} = 0"}, 0))
    _finish(pair, removal.done)
    items = [item for item in pair.plain.ready if item.id in handles]
    assert (removal.taken, removal.problem) == (len(items), None)
    pair.plain.take_out(items, "purged")
    pair.plain.discards["removed"] += len(items)


def move(pair, handles, divisor):
    """Move by handles those without a TTL, which would run out in the destination."""
    items = [item for item in pair.plain.ready if item.id in handles and item.ttl_ms is None]
    where = parse_where({"handles": [handles[item.id] for item in items]}, 0)
    transfer = Move(_client(pair), WORK, DEAD, where=where)
    _finish(pair, transfer.done)
    assert (transfer.moved, transfer.problem) == (len(items), None)
    pair.plain.take_out(items, "moved")
    pair.plain.dead += [replace(item, deliveries=0) for item in items]


def copy(pair, handles, divisor):
    """Copy by its id the first match without a TTL, and remove the copy again."""
    for item in [each for each in pair.plain.ready if each.id in handles and each.ttl_ms is None][
        :1
    ]:
        where = parse_where({"message_id": item.id, "state": "ready"}, 0)
        _finish(pair, Copy(_client(pair), WORK, DEAD, None, None, where).done)
        _finish(pair, Removal(_queue(pair, DEAD), where).done)
        pair.plain.discards["removed"] += 1
        pair.count_copy()


def _queue(pair, name=WORK):
    return pair.node.broker.vhosts["/"].queues[name]


def _client(pair):
    return Client(pair.node.broker.vhosts["/"], pair.node.broker.users.local_operator)


def _id(message):
    return int(Properties(message.properties).text(MESSAGE_ID))


def _finish(pair, future):
    pair.node.host.settle()
    future.result()
