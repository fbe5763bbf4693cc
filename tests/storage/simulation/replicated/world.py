"""One seeded run: three nodes take turns to lead a queue, fall behind, crash and catch up."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import count
from random import Random

from leveret.cluster.replica_group import EPOCH_GAP
from tests.storage.simulation.errors import require
from tests.storage.simulation.host import Clock, SimulatedHost
from tests.storage.simulation.queues import FEATURED, KINDS, ORIGINS, PARKED
from tests.storage.simulation.replicated.member import Member
from tests.storage.simulation.replicated.session import Session
from tests.storage.simulation.world import TRIGGERS, small_limits

_STEPS = 250
_KINDS = [kind for kind in ORIGINS + FEATURED if kind.durable]
_KINDS += [KINDS[PARKED], KINDS["everything"], KINDS["quorum-limited"]] * 3


class Epoch:
    def __init__(self, number, epoch_start, member, replica, lineage):
        self.number, self.epoch_start, self.member, self.replica = (
            number,
            epoch_start,
            member,
            replica,
        )
        self.lineage = lineage  # By earlier epoch: how far its entries are part of this one's past.
        self.index = self.synced = self.commit = -1
        self.contents = {}
        self.sessions = {}

    def descends_from(self, seen_indexes):
        return all(
            number == self.number or index <= self.lineage.get(number, -1)
            for number, index in seen_indexes.items()
        )


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clock = Clock()
        self.loop = SimulatedHost(self.clock, None)
        self.kind = random.choice(_KINDS)
        self.limits = replace(
            small_limits(random),
            catch_up_read_bytes=random.choice([100, 1000]),
            catch_up_removals_max=random.choice([2, 1000, 1000]),
        )
        self.numbers = count()
        self.reached = Counter()
        self.in_sync = {}  # The replicas that a commit needs, and their members.
        self.seen_indexes = defaultdict(
            dict
        )  # By replica and epoch: the last index that it has seen.
        self.earlier_deliveries = Counter()
        self._deliveries = Counter()
        self._members = [Member(self, name) for name in "abc"]
        self._epoch = None
        self._past = []
        self._diverged = set()

    def run(self):
        self._create_group()
        actions = {
            self._work: 40,
            self._settle_anywhere: 3,
            self._wait: 3,
            self._connect: 8,
            self._disconnect: 1.5,
            self._shrink_in_sync_set: 2,
            self._elect: 1.5,
            self._crash: 1.2,
            self._restart: 4,
        }
        for _ in range(_STEPS):
            self.random.choices(list(actions), list(actions.values()))[0]()
            self._pass(self.random.choice([0, 0.03, 0.3, 3]), self.random.choice([0, 1, 50]))
        self._finish()
        return self

    def on_death(self, member):
        self.reached["crashes"] += 1
        if self._epoch is not None and self._epoch.member is member:
            self._end_epoch()
        self._end_session(member)

    def on_divergence(self, session):
        self._diverged.add(session.replica.id)
        self._end_session(session.member)

    def _create_group(self):
        """Replicate the queue. Half of the time it already has messages, some of them taken."""
        for member in self._members:
            member.start()
        first, *others = self._members
        for _ in range(self.random.choice([0, 25])):
            first.clients.work()
            self._pass(1, 0)
        self.loop.run_until(lambda: first.node.store.journal.held_open is None, "a commit")
        self.in_sync[first.create_replica(first.queue.id).id] = first
        for member in others:
            member.serving.end()
            member.sync(member.create_replica(), lambda: None)
        self._elect()
        self.loop.run_until(lambda: self._epoch.synced >= 0, "the first marker")
        self.loop.run_for(200)

    def _finish(self):
        for member in self._members:
            member.disk.cancel_crash()
        for _ in self._members:
            self._restart()
        self._elect()
        for _ in range(4000):
            self._connect()
            self._pass(5, 1000)
            if len(self._epoch.sessions) == 2 and all(
                session.replica.id in self.in_sync and session.acked >= self._epoch.epoch_start
                for session in self._epoch.sessions.values()
            ):
                break
        else:
            require(False, "the replicas do not catch up")
        self._end_epoch()
        for _ in range(2):  # A deletion may park dead letters.
            for member in self._members:
                member.delete_everything()
            self.loop.run_for(2500)
        for member in self._members:
            member.check_nothing_is_left()

    def _pass(self, duration_ms, deliveries):
        for member in self._running():
            member.act(member.clients.transmit)
        self.loop.run_for(duration_ms)
        for session in list(self._epoch.sessions.values()) if self._epoch else []:
            if self.random.random() < 0.7:
                session.deliver(deliveries)
        if self._epoch is not None:
            self._epoch.member.act(partial(self._commit, self._epoch))

    def _running(self):
        return [member for member in self._members if member.node is not None]

    def _work(self):
        if self._epoch is None:
            self._elect()
        elif self._epoch.commit >= 0:
            self._epoch.member.act(self._epoch.member.clients.work)
        else:
            self._connect()

    def _settle_anywhere(self):
        for member in self._running():
            member.clients.settle()

    def _wait(self):
        self.loop.run_for(self.random.choice([30, 300, 1100]))

    def _crash(self):
        for member in self.random.sample(self._running(), min(len(self._running()), 1)):
            if self.random.random() < 0.3:
                member.die()
            else:
                member.disk.crash_after(self.random.randrange(12), self.random.choice(TRIGGERS))

    def _restart(self):
        for member in [member for member in self._members if member.node is None][:1]:
            member.start()

    def _elect(self):
        able = [
            (replica_id, member)
            for replica_id, member in self.in_sync.items()
            if member.node is not None
        ]
        if not able:
            return
        if self._epoch is not None:
            self._end_epoch()
        replica_id, member = self.random.choice(able)
        replica, lineage = member.replicas[replica_id], {}
        for past in [past for past in self._past if past.epoch_start <= replica.index][-1:]:
            lineage = past.lineage | {past.number: replica.index}
        require(all(past.commit <= replica.index for past in self._past), "a commit is lost")
        epoch_start = (
            max([past.epoch_start for past in self._past] + [replica.highest_position()])
            + EPOCH_GAP
        )
        epoch = self._epoch = Epoch(len(self._past) + 1, epoch_start, member, replica, lineage)
        self._past.append(epoch)
        self._diverged.discard(replica_id)
        self.earlier_deliveries |= self._deliveries
        if lineage:
            member.check_untouched(replica)
        replica.raise_fence(epoch.number)
        replica.begin_epoch(epoch_start, partial(self._on_appended, epoch))

    def _end_epoch(self):
        epoch = self._epoch
        for member in list(epoch.sessions):
            self._end_session(member)
        self._epoch = None
        if epoch.member.node is not None:
            self.reached["demoted with messages taken"] += epoch.member.queue.unacked > 0
            epoch.member.serving.end()
            epoch.replica.end_epoch()
            self._record_state(epoch)
        self.seen_indexes[epoch.replica.id][epoch.number] = epoch.replica.index

    def _record_state(self, epoch):
        epoch.contents = epoch.member.record_state(epoch.replica)
        self._deliveries |= {location: held.deliveries for location, held in epoch.contents.items()}

    def _on_appended(self, epoch, index, operations):
        def on_synced():
            epoch.synced = index

        require(epoch is self._epoch, "an entry came after its epoch")
        require(
            max(epoch.index, epoch.epoch_start - 1) < index == epoch.replica.index, "a wrong index"
        )
        epoch.index = index
        self._record_state(epoch)
        packed = epoch.member.pack(operations)
        for session in epoch.sessions.values():
            session.send_log_entry(index, packed, epoch.contents)
        epoch.member.sync(epoch.replica, on_synced)

    def _commit(self, epoch):
        acked = {session.replica.id: session.acked for session in epoch.sessions.values()}
        acked[epoch.replica.id] = epoch.synced
        for member, session in epoch.sessions.items():
            if session.acked >= max(epoch.commit, epoch.epoch_start):
                self.in_sync = {
                    replica_id: other
                    for replica_id, other in self.in_sync.items()
                    if other is not member
                }
                self.in_sync[session.replica.id] = member
        commit = min(acked.get(replica_id, -1) for replica_id in self.in_sync)
        if commit > epoch.commit:
            is_first, epoch.commit = epoch.commit < 0, commit
            epoch.replica.commit(commit)
            if is_first:
                epoch.member.serve(epoch.replica, epoch.number)

    def _connect(self):
        epoch = self._epoch
        if epoch is None or epoch.synced < 0:
            return
        free = [other for other in self._running() if other not in (epoch.member, *epoch.sessions)]
        for member in self.random.sample(free, min(len(free), 1)):
            usable = [
                replica for replica in member.replicas.values() if replica.id not in self._diverged
            ]
            in_sync = [replica for replica in usable if replica.id in self.in_sync]
            replica = (in_sync or usable or [member.create_replica()])[-1]
            for other in list(member.replicas.values()):
                if other is not replica and other.id not in self.in_sync:
                    member.discard(other)
            epoch.sessions[member] = Session(self, epoch, member, replica)
            epoch.member.act(epoch.sessions[member].send_more)

    def _disconnect(self):
        self._end_session(self.random.choice(self._members))

    def _end_session(self, member):
        if self._epoch is not None and member in self._epoch.sessions:
            self._epoch.sessions.pop(member).end()

    def _shrink_in_sync_set(self):
        epoch = self._epoch
        if epoch is not None and epoch.synced >= 0:
            present = (epoch.member, *epoch.sessions)
            self.in_sync = {
                replica_id: member
                for replica_id, member in self.in_sync.items()
                if member in present
            }
