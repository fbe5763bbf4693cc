"""A repair of something else leaves the replica of a stream able to cut its uncommitted chunks."""

from contextlib import closing, contextmanager
from random import Random

from leveret.broker.records import ReplicaRecord, encode_record
from leveret.storage.disk import LocalDisk
from leveret.storage.limits import KIB, StorageLimits
from leveret.storage.store import Store
from leveret.storage.stream.reader import LogReader
from tests.storage.repair.steps import repair_in_process
from tests.storage.simulation.host import Clock, SimulatedHost
from tests.support.files import flip, flip_bit


@contextmanager
def running(path):
    host = SimulatedHost(Clock(), lambda: 0.05)
    with closing(LocalDisk(path)) as disk:
        store = Store(host.scheduler, disk, StorageLimits(reserve_bytes=KIB), Random())
        with closing(store):
            store.recover()
            yield host, store


def make_replica(path):
    """Leave chunks 0 to 2 in a segment and chunk 3 in the journal. Only the first is committed."""
    with running(path) as (host, store):
        record = ReplicaRecord(id=7, queue_id=8, vhost_id=9, backlog_id=7, is_stream=True)
        store.define("7", encode_record(record))
        log = store.streams.open(7)
        log.set_replica_state(b"state")
        for number in range(4):
            log.append_entries(b"\0\0\0\3<%d>" % number, 1, 1, None, "publisher", number)
            done = store.checkpointer.start() if number < 3 else log.committed()
            host.run_until(lambda done=done: done.done, "the disk")
            log.commit(1)


def test_a_sound_replica_keeps_its_uncommitted_chunks(tmp_path):
    make_replica(tmp_path)
    flip_bit(*(tmp_path / "streams").iterdir(), 0)
    assert "retired" not in repair_in_process(tmp_path).text
    with running(tmp_path) as (host, store):
        log = store.streams.logs[7]
        assert (log.committed_offset, log.end_offset, log.publisher_id("publisher")) == (1, 4, 3)
        log.cut(2)
        assert log.publisher_id("publisher") == 1
        log.append(b"new")
        log.seal_chunk()
        reader, read = LogReader(log, lambda: None, is_copy=True), []
        while len(read) < 3:
            host.run_until(reader.peek, "a chunk")
            read.append(reader.next().entries()[4:])
        assert read == [b"<0>", b"<1>", b"new"]


def test_a_replica_that_loses_a_chunk_is_retired(tmp_path):
    make_replica(tmp_path)
    flip(tmp_path / "streams", b"<1>")
    assert "it is retired" in repair_in_process(tmp_path).text
