"""Random changes to logs, each made to the real log and to its model."""

from dataclasses import replace

from leveret.storage.stream.log import StreamReplicator
from leveret.storage.stream.resources import LogOptions
from tests.storage.simulation.errors import require
from tests.storage.simulation.streams.model import CheckedReader, Model, framed

PLAIN, SIZED, AGED, LEADER, FOLLOWER = LOG_IDS = range(1, 6)
MAX_AGE_MS = 4000
OPTIONS = {
    PLAIN: LogOptions(segment_bytes=4000),
    SIZED: LogOptions(max_bytes=3000),
    AGED: LogOptions(max_age_ms=MAX_AGE_MS),
    LEADER: LogOptions(segment_bytes=2000, filter_bytes=32),
    FOLLOWER: LogOptions(segment_bytes=700),
}
_VALUES = (b"", b"", b"red", b"green")


class Mirror(StreamReplicator):
    """Copies a leader's changes to a follower in the same store, and so in the same batch."""

    def __init__(self, leader, follower):
        super().__init__()
        self._leader, self._follower = leader, follower

    def on_chunk(self, chunk):
        self._follower.append_stored(chunk.stored(), chunk.file)

    def on_change(self, change):
        self._follower.apply_change(change)

    def request_start(self, offset):
        self._leader.move_start(offset)
        self._follower.move_start(offset)


class Workload:
    def __init__(self, random, reached):
        self._random = random
        self._reached = reached
        self._numbers = iter(range(1, 1 << 30))
        self.models = dict.fromkeys(LOG_IDS[:-1], Model())
        self.truncated = dict.fromkeys(LOG_IDS, 0)  # The highest start that was asked for.
        self.committed = 0  # Of the leader. Its copies may forget that in a crash.
        self.cuts = 0
        self.drops = 0

    def begin(self, store):
        self._store = store
        self.readers = []
        self.logs = {log_id: store.streams.open(log_id) for log_id in LOG_IDS}
        for log_id, log in self.logs.items():
            log.configure(OPTIONS[log_id])
        self.logs[LEADER].replicator = Mirror(self.logs[LEADER], self.logs[FOLLOWER])

    def model_of(self, log_id):
        return self.models[min(log_id, LEADER)]

    def step(self):
        random = self._random
        actions = {
            self._append: 30,
            self._append_entries: 20,
            self._append_file: 2,
            self._track: 6,
            self._truncate: 1.5,
            self._cut: 3,
            self._drop: 0.3,
            self._open_reader: 6,
        }
        (action,) = random.choices(list(actions), list(actions.values()))
        log_id = random.choice(list(self.models))
        if log_id == LEADER:
            self._set_version()
        action(log_id, self.logs[log_id])

    def read(self):
        for reader in self.readers:
            reader.read(self.model_of(reader.log.id), self._random.choice([0, 1, 5, 100]))

    def read_to_the_end(self):
        """Read what is at hand, and return whether that was all."""
        for reader in self.readers:
            reader.read(self.model_of(reader.log.id))
            require(reader.reader.error is None, "a message was lost", reader.reader.error)
        return all(reader.is_done() for reader in self.readers)

    def _update(self, log_id, **fields):
        self.models[log_id] = replace(self.models[log_id], **fields)

    def _set_version(self):
        version = b"%d" % next(self._numbers)
        for log_id in (LEADER, FOLLOWER):
            self.logs[log_id].set_replica_state(version)
        self._update(LEADER, version=version)

    def _message(self):
        return b"%d:" % next(self._numbers) + self._random.randbytes(self._random.choice([5, 90]))

    def _append(self, log_id, log):
        for _ in range(self._random.choice([1, 1, 8])):
            message, value = self._message(), self._random.choice(_VALUES)
            log.append(message, value)
            self.models[log_id] = self.models[log_id].append(framed(message), 1, value)

    def _append_entries(self, log_id, log):
        random, model = self._random, self.models[log_id]
        before = len(model.entries)
        for _ in range(random.choice([1, 3, 12])):
            records, encoded = random.choice([1, 1, 7]), framed(self._message())
            if records > 1:
                encoded = b"\x90" + records.to_bytes(2, "big") + bytes(4) + encoded
            model = model.append(encoded, records, random.choice(_VALUES))
        added, name = model.entries[before:], random.choice(["", "a", "b\udcff"])
        publishing_id = (1 << 63) + next(self._numbers)
        log.append_entries(
            b"".join(entry.encoded for entry in added),
            len(added),
            sum(entry.records for entry in added),
            [entry.filter_value for entry in added],
            name,
            publishing_id,
        )
        self.models[log_id] = model
        if name:
            self._update(log_id, marks={**model.marks, name: publishing_id})

    def _append_file(self, log_id, log):
        body, bodies = self._message() * 3, self._store.bodies
        writer = bodies.create(len(body))
        if writer.write(body):
            log.append_file(b"head", writer.file, b"tail", b"red")
            encoded = framed(b"head" + body + b"tail")
            self.models[log_id] = self.models[log_id].append(encoded, 1, b"red")
            self._reached["body file"] += 1
        bodies.release(writer.file)

    def _track(self, log_id, log):
        random, model = self._random, self.models[log_id]
        name, offset = random.choice("ab"), random.choice([None, 0, next(self._numbers)])
        if log_id != LEADER and random.random() < 0.2:
            log.forget_publisher(name)
            self._update(
                log_id, marks={key: id_ for key, id_ in model.marks.items() if key != name}
            )
        log.store_offset(name, offset)
        offsets = {**model.offsets, name: offset}
        self._update(log_id, offsets={key: at for key, at in offsets.items() if at is not None})

    def _truncate(self, log_id, log):
        offset = self._random.choice([log.end_offset, self._random.randint(0, log.end_offset)])
        log.truncate(offset)
        for each in (LEADER, FOLLOWER) if log_id == LEADER else (log_id,):
            self.truncated[each] = max(self.truncated[each], min(offset, log.committed_offset))

    def _cut(self, _log_id, _log):
        leader, follower = self.logs[LEADER], self.logs[FOLLOWER]
        leader.seal_chunk()
        committed = max(leader.committed_offset, follower.committed_offset, self.committed)
        offsets = [
            each.first_offset for each in leader.uncommitted if each.first_offset >= committed
        ]
        if offsets:
            offset = self._random.choice(offsets)
            self._set_version()
            leader.cut(offset)
            follower.cut(offset)
            self.models[LEADER] = self.models[LEADER].cut(offset)
            self.cuts += 1
            self._reached["cut"] += 1
        follower.apply_snapshot(leader.snapshot())

    def _drop(self, log_id, log):
        """Drop a log, and make another with the same id."""
        if log_id == PLAIN:
            for reader in [each for each in self.readers if each.log is log]:
                self._close(reader)
            log.drop()
            log = self.logs[log_id] = self._store.streams.open(log_id)
            log.configure(OPTIONS[log_id])
            self.models[log_id] = Model()
            self.drops += 1
            self._reached["drop"] += 1

    def _open_reader(self, _log_id, _log):
        random = self._random
        if len(self.readers) > 5:
            self._close(random.choice(self.readers))
        log = self.logs[random.choice(LOG_IDS)]
        self.readers.append(
            CheckedReader(
                log,
                self._store.disk,
                offset=random.choice([0, random.randint(0, log.committed_offset)]),
                wanted=random.choice([None, None, b"red"]),
                merges=random.random() < 0.3,
            )
        )

    def _close(self, reader):
        reader.reader.close()
        self.readers.remove(reader)
