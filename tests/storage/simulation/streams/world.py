"""One seeded run: a store with five logs lives, dies and recovers, and at last is damaged.

After each recovery, all the logs together must be as they were at the end of some turn, no earlier
than the last that was confirmed or that a reader could see.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from leveret.storage.errors import StorageError
from leveret.storage.layout import BODIES, INDEXES, JOURNAL, STREAMS
from leveret.storage.store import Store
from tests.storage.simulation.disk import FAST_SYNC_MS, SimulatedDisk
from tests.storage.simulation.errors import Crash, require
from tests.storage.simulation.host import Clock, SimulatedHost
from tests.storage.simulation.streams.model import CheckedReader, summary_of
from tests.storage.simulation.streams.workload import (
    AGED,
    FOLLOWER,
    LEADER,
    LOG_IDS,
    MAX_AGE_MS,
    OPTIONS,
    PLAIN,
    SIZED,
    Workload,
)
from tests.storage.simulation.world import small_limits

_LIVES = 5
_TRIGGERS = (
    None,
    ("create", JOURNAL),
    ("sync", JOURNAL),
    ("create", STREAMS),
    ("sync", STREAMS),
    ("remove", STREAMS),
    ("write", INDEXES),
    ("write", "catalog"),
)
PATHS = ("cut", "drop", "body file", "shortage", "crash", "clean stop", "damage", "index read")


@dataclass
class Moment:
    """The models after a step, and the starts that the logs had reached."""

    models: dict
    starts: dict
    drops: int


class World:
    def __init__(self, seed, omitted_sync=None, sabotage=lambda store: None):
        self._random = random = Random(seed)
        self._sabotage = sabotage
        self._clock = Clock()
        self._limits = replace(
            small_limits(random),
            stream_chunk_bytes=random.choice([150, 600]),
            stream_index_step_bytes=random.choice([100, 500]),
            stream_tail_bytes=random.choice([500, 8000]),
            stream_read_bytes=random.choice([600, 20_000]),
        )
        self.reached = Counter()
        self._workload = Workload(random, self.reached)
        self.disk = SimulatedDisk(self._clock, random)
        self.disk.omitted_sync = omitted_sync
        self.disk.sync_ms = lambda: random.choice([FAST_SYNC_MS] * 3 + [20 * random.random()])
        self.disk.watch = self._watch
        self._moments = [Moment(dict(self._workload.models), dict.fromkeys(LOG_IDS, 0), 0)]
        self._confirmed = 0  # The number of the last moment that must survive.

    def run(self):
        """Run the seed. This raises `BrokenPromiseError`, or whatever the store raises."""
        for _ in range(_LIVES):
            self._recover()
            self._live()
        self._recover()
        self._check_retention()
        self._stop()
        self._check_no_file_is_left_over()
        self._damage()
        return self

    def _watch(self, operation, name, _extent):
        if operation == "read" and name.startswith(INDEXES):
            self.reached["index read"] += 1

    # Recovering

    def _start(self):
        random = self._random
        self._host = SimulatedHost(self._clock, lambda: random.random() * random.choice([0.1, 9]))
        self._store = Store(self._host.scheduler, self.disk, self._limits, Random(random.random()))
        self.disk.recovering = True
        try:
            self._store.recover()
        finally:
            self.disk.recovering = False

    def _recover(self):
        while self._random.random() < 0.2:
            self.disk.crash_after(self._random.randrange(30))
            try:
                self._start()
            except Crash:
                self.reached["crash in recovery"] += 1
            self._end_process()
        self._start()
        logs = {log_id: self._store.streams.open(log_id) for log_id in LOG_IDS}
        for log in logs.values():
            require(log.damage is None, "a crash was taken for damage", log.damage)
        moment = self._find_moment(logs)
        self._workload.models, self._workload.drops = dict(moment.models), moment.drops
        self._moments, self._confirmed = [moment], 0
        for log in logs.values():
            self._read_all(log)
            self._check_seek_by_time(log)
        self._workload.begin(self._store)
        self._host.before_turn = partial(self._sabotage, self._store)

    def _find_moment(self, logs):
        confirmed = self._moments[self._confirmed]
        for moment in reversed(self._moments[self._confirmed :]):
            models = moment.models | {FOLLOWER: moment.models[LEADER]}
            if all(summary_of(logs[each]) == models[each].summary() for each in LOG_IDS):
                for log_id, log in logs.items():
                    is_another = log_id == PLAIN and moment.drops != confirmed.drops
                    is_kept = log.start_offset >= confirmed.starts[log_id]
                    require(is_kept or is_another, "a truncation was undone")
                    is_asked_for = log.start_offset <= self._workload.truncated[log_id]
                    require(is_asked_for or log_id in (SIZED, AGED), "the start moved by itself")
                starts = {log_id: log.start_offset for log_id, log in logs.items()}
                return replace(moment, starts=starts)
        return require(False, "the logs are in no state that they had since the last confirm")

    def _read_all(self, log, offset=0):
        reader = CheckedReader(log, self.disk, offset, is_copy=True)

        def read():
            reader.read(self._workload.model_of(log.id))
            return reader.is_done()

        self._host.run_until(read, "a reader to reach the end")
        reader.reader.close()
        if not self.reached["damage"]:
            require(reader.reader.error is None, "a message was lost", reader.reader.error)
        return reader

    def _check_seek_by_time(self, log):
        times = {}
        reader = CheckedReader(log, self.disk).reader

        def read():
            while chunk := reader.next():
                times.setdefault(chunk.timestamp_ms, max(chunk.first_offset, log.start_offset))
            return reader.offset >= log.committed_offset

        self._host.run_until(read, "a reader to reach the end")
        reader.close()
        time_ms = self._random.choice([*times, 1]) + self._random.choice([0, 1])
        expected = min([at for ms, at in times.items() if ms >= time_ms] + [log.committed_offset])
        found = log.offset_at(time_ms)
        self._host.run_until(lambda: found.done, "a seek")
        require(found.result() == expected, "a seek by time went wrong", found.result(), expected)

    # Living and dying

    def _live(self):
        random = self._random
        try:
            self._work(random.choice([0, 5, 40, 90]))
            if random.random() < 0.2:
                self._host.run_until(self._workload.read_to_the_end, "the readers to catch up")
            if random.random() < 0.25:
                self._stop()
                self.reached["clean stop"] += 1
            elif random.random() < 0.8:
                self.disk.crash_after(random.choice([0, 0, 1, 3, 9]), random.choice(_TRIGGERS))
                self._work(25)
        except Crash:
            self.reached["crash"] += 1
        self._end_process()

    def _work(self, steps):
        random, workload = self._random, self._workload
        for _ in range(steps):
            workload.step()
            starts = {log_id: log.start_offset for log_id, log in workload.logs.items()}
            self._moments.append(Moment(dict(workload.models), starts, workload.drops))
            if random.random() < 0.6:
                end = workload.logs[LEADER].end_offset if random.random() < 0.3 else 0
                confirm = partial(self._confirm, len(self._moments) - 1, end, workload.cuts)
                self._store.journal.committed().then(confirm)
            if random.random() < 0.02:
                self._begin_shortage()
            if random.random() < 0.02:
                self._host.scheduler.on_wall_clock_step(random.choice([-3000, 500]))
            (longest_ms,) = random.choices([0, 0.3, 3, 60, 1500], [30, 30, 25, 10, 5])
            self._host.run_for(random.random() * longest_ms)
            workload.read()
            self._confirm_what_readers_may_see()

    def _confirm(self, number, leader_end, cuts):
        workload = self._workload
        self._confirmed = max(self._confirmed, number)
        if cuts == workload.cuts:
            workload.committed = max(workload.committed, leader_end)
            for log_id in (LEADER, FOLLOWER):
                workload.logs[log_id].commit(workload.committed)

    def _confirm_what_readers_may_see(self):
        for log_id in (SIZED, AGED):
            committed = self._workload.logs[log_id].committed_offset
            while self._moments[self._confirmed].models[log_id].end < committed:
                self._confirmed += 1

    def _begin_shortage(self):
        self.reached["shortage"] += 1
        if self._random.random() < 0.6:
            self.disk.room_bytes = self._random.choice([0, self._random.randrange(1500)])
        else:
            self.disk.lacks_descriptors = True
        self._host.call_later(self._random.choice([5, 300, 2500]), self._end_shortage)

    def _end_shortage(self):
        self.disk.room_bytes, self.disk.lacks_descriptors = None, False

    def _stop(self):
        stopped = self._store.stop()
        try:
            self._host.run_until(lambda: stopped.done, "the store to stop")
        except StorageError as error:
            if "No space" not in str(error) and "is full" not in str(error):
                raise
        else:
            self._confirmed = len(self._moments) - 1
            self._store.close()
            require(not self.disk.open_files, "a file was left open")

    def _end_process(self):
        self._end_shortage()
        if self._random.random() < 0.35:
            self.disk.end_process()
        else:
            self.disk.cut_power()
        self._clock.ms += self._random.choice([1, 50, 2000])

    # The end

    def _check_retention(self):
        aged, sized = self._workload.logs[AGED], self._workload.logs[SIZED]
        self._host.run_for(max(aged.last_ms - self._clock.ms, 0) + MAX_AGE_MS + 1500)
        require(aged.start_offset == aged.end_offset, "an idle log keeps what has expired")
        require(not aged.size_bytes, "expired segments are kept")
        is_small = sized.size_bytes <= OPTIONS[SIZED].max_bytes
        require(is_small or len(sized.segments) == 1, "a log stays over its size")

    def _check_no_file_is_left_over(self):
        segments = [each for log in self._workload.logs.values() for each in log.segments]
        require(set(self.disk.sizes(STREAMS)) == {each.name() for each in segments}, "stray files")
        require(
            set(self.disk.sizes(INDEXES)) <= {each.index_name() for each in segments}, "indexes"
        )
        bodies = {file.id for each in segments for file in each.bodies.values()}
        require(len(self.disk.sizes(BODIES)) == len(bodies), "a body file was left over")

    def _damage(self):
        """Damage a file. Readers then stop with an error, or get all as it was."""
        random = self._random
        sizes = self.disk.sizes(STREAMS) | self.disk.sizes(INDEXES)
        if not sizes:
            return
        name = random.choice(sorted(sizes))
        file, at = self.disk.open(name), random.randrange(sizes[name])
        if random.random() < 0.7:
            file.write(at, bytes([file.read(at, 1)[0] ^ 1 << random.randrange(8)]))
        else:
            file.truncate(at)
        self.reached["damage"] += 1
        self._start()
        for log in self._store.streams.logs.values():
            for offset in (0, random.randint(0, log.end_offset)):
                error = self._read_all(log, offset).reader.error
                require(error is None or error.file == name, "the wrong file is blamed")
                require(error is None or name.startswith(STREAMS), "an index stops a reader")
                require(error is None or log.damage is not None, "damage is not reported")
