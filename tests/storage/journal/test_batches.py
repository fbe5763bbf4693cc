"""A corrupted journal file is cut at its unsynced tail, or else reported as damaged."""

from contextlib import closing
from itertools import accumulate
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.storage.errors import DamageError
from leveret.storage.journal import operations
from leveret.storage.journal.batch import HEADER_BYTES, BatchReader, batch_header
from leveret.storage.layout import JOURNAL, file_name
from leveret.storage.store import Store
from tests.support.manual import TINY_STORAGE, ManualHost, ManualNode
from tests.support.memory_disk import MemoryFile
from tests.support.strategies import flipped, seeded
from tests.support.wire import sized

SALT = 0x0123456789ABCDEF
START = 1000

# Each batch is a payload, and whether all before it had been synced when it was sealed.
some_batches = st.lists(st.tuples(st.binary(max_size=12), st.booleans()), min_size=1, max_size=4)


def written(batches):
    data, synced = b"", START
    for payload, follows_sync in batches:
        offset = START + len(data)
        synced = offset if follows_sync else synced
        data += batch_header(SALT, offset, synced, [payload]) + payload
    return data


def read(data):
    reader = BatchReader(MemoryFile(data), "file", SALT, START, len(data))
    payloads = list(reader.payloads())
    reader.check_tail()
    return payloads, reader.at


def bounds(batches):
    return [0, *accumulate(HEADER_BYTES + len(payload) for payload, _ in batches)]


def whole_before(batches, at):
    ends = [end for end in bounds(batches) if end <= at]
    return [payload for payload, _ in batches[: len(ends) - 1]], ends[-1]


@seeded
@given(some_batches)
def test_any_truncation_keeps_the_whole_batches(batches):
    data = written(batches)
    for end in range(len(data) + 1):
        assert read(data[:end]) == whole_before(batches, end)


@settings(seeded, max_examples=30)
@given(some_batches)
def test_any_flipped_bit_is_damage_if_a_later_batch_records_its_sync(batches):
    data = written(batches)
    for bit in range(8 * len(data)):
        kept, cut_at = whole_before(batches, bit // 8)
        if any(follows_sync for _, follows_sync in batches[len(kept) + 1 :]):
            with pytest.raises(DamageError) as damage:
                read(flipped(data, bit))
            assert (damage.value.file, damage.value.offset) == ("file", cut_at)
        else:
            assert read(flipped(data, bit)) == (kept, cut_at)


@pytest.mark.parametrize("shift", range(-HEADER_BYTES - 2, 3))
def test_a_sync_record_is_found_across_the_edge_of_a_read(shift):
    data = written([(bytes((1 << 20) - HEADER_BYTES + shift), False), (b"", True)])
    with pytest.raises(DamageError):
        read(flipped(data, 0))


def test_batch_inside_a_message_is_not_taken_for_one():
    data = written([(written([(b"first", False), (b"second", True)]), False)])
    assert read(flipped(data, 0)) == ([], 0)


@pytest.mark.parametrize(
    "payload",
    [
        pytest.param(b"\xff" + bytes(40), id="unknown operation"),
        pytest.param(bytes([operations.ENQUEUE]) + bytes(44), id="enqueue without a message"),
        pytest.param(bytes([operations.REMOVE]) + bytes(35), id="cut operation"),
        pytest.param(bytes([operations.MESSAGE]), id="cut message"),
        pytest.param(bytes([operations.UNDEFINE]) + sized(b"\xff"), id="key that is not text"),
    ],
)
def test_undecodable_batch_with_a_valid_checksum_is_damage(payload):
    with closing(ManualNode()) as node:
        name = file_name(JOURNAL, 0)
        batch = batch_header(node.broker.store.journal.salt, 0, 0, [payload]) + payload
        node.disk.files[name] = bytearray(batch)
        with pytest.raises(DamageError, match=f"{name} is damaged at offset 0"):
            Store(ManualHost().scheduler, node.disk, TINY_STORAGE, Random(1)).recover()
        assert node.disk.files[name] == batch
