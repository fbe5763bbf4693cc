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
    def __init__(self, number, floor, member, copy, lineage):
        self.number, self.floor, self.member, self.copy = number, floor, member, copy
        self.lineage = lineage  # By earlier epoch: how far its entries are part of this one's past.
        self.index = self.synced = self.commit = -1
        self.contents = {}
        self.sessions = {}

    def descends_from(self, influences):
        return all(
            number == self.number or index <= self.lineage.get(number, -1)
            for number, index in influences.items()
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
            catch_up_settles_max=random.choice([2, 1000, 1000]),
        )
        self.numbers = count()
        self.reached = Counter()
        self.listed = {}  # The copies that a commit needs, and their members.
        self.influences = defaultdict(dict)  # By copy and epoch: the last index that it has seen.
        self.earlier_deliveries = Counter()
        self._deliveries = Counter()
        self._members = [Member(self, name) for name in "abc"]
        self._epoch = None
        self._past = []
        self._diverged = set()

    def run(self):
        self._found()
        actions = {
            self._work: 40,
            self._settle_anywhere: 3,
            self._wait: 3,
            self._connect: 8,
            self._disconnect: 1.5,
            self._unlist: 2,
            self._elect: 1.5,
            self._crash: 1.2,
            self._restart: 4,
        }
        for _ in range(_STEPS):
            self.random.choices(list(actions), list(actions.values()))[0]()
            self._pass(self.random.choice([0, 0.03, 0.3, 3]), self.random.choice([0, 1, 50]))
        self._finish()
        return self

    def note_death(self, member):
        self.reached["crashes"] += 1
        if self._epoch is not None and self._epoch.member is member:
            self._end_epoch()
        self._end_session(member)

    def note_divergence(self, session):
        self._diverged.add(session.copy.id)
        self._end_session(session.member)

    def _found(self):
        """Half of the queues have messages, some of them taken, before they are replicated."""
        for member in self._members:
            member.start()
        first, *others = self._members
        for _ in range(self.random.choice([0, 25])):
            first.users.work()
            self._pass(1, 0)
        self.loop.run_until(lambda: first.node.store.journal.held_open is None, "a commit")
        self.listed[first.create_copy(first.queue.id).id] = first
        for member in others:
            member.serving.end()
            member.sync(member.create_copy(), lambda: None)
        self._elect()
        self.loop.run_until(lambda: self._epoch.synced >= 0, "the first marker")
        self.loop.run_for(200)

    def _finish(self):
        for member in self._members:
            member.disk.defuse()
        for _ in self._members:
            self._restart()
        self._elect()
        for _ in range(4000):
            self._connect()
            self._pass(5, 1000)
            if len(self._epoch.sessions) == 2 and all(
                session.copy.id in self.listed and session.acked >= self._epoch.floor
                for session in self._epoch.sessions.values()
            ):
                break
        else:
            require(False, "the copies do not catch up")
        self._end_epoch()
        for _ in range(2):  # A deletion may park letters.
            for member in self._members:
                member.delete_everything()
            self.loop.run_for(2500)
        for member in self._members:
            member.check_nothing_is_left()

    def _pass(self, duration_ms, deliveries):
        for member in self._running():
            member.act(member.users.transmit)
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
            self._epoch.member.act(self._epoch.member.users.work)
        else:
            self._connect()

    def _settle_anywhere(self):
        for member in self._running():
            member.users.settle()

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
        able = [(id, member) for id, member in self.listed.items() if member.node is not None]
        if not able:
            return
        if self._epoch is not None:
            self._end_epoch()
        copy_id, member = self.random.choice(able)
        copy, lineage = member.copies[copy_id], {}
        for past in [past for past in self._past if past.floor <= copy.index][-1:]:
            lineage = past.lineage | {past.number: copy.index}
        require(all(past.commit <= copy.index for past in self._past), "a commit is lost")
        floor = max([past.floor for past in self._past] + [copy.highest_position()]) + EPOCH_GAP
        epoch = self._epoch = Epoch(len(self._past) + 1, floor, member, copy, lineage)
        self._past.append(epoch)
        self._diverged.discard(copy_id)
        self.earlier_deliveries |= self._deliveries
        if lineage:
            member.check_untouched(copy)
        copy.raise_fence(epoch.number)
        copy.begin_epoch(floor, partial(self._on_appended, epoch))

    def _end_epoch(self):
        epoch = self._epoch
        for member in list(epoch.sessions):
            self._end_session(member)
        self._epoch = None
        if epoch.member.node is not None:
            self.reached["demoted with messages taken"] += epoch.member.queue.unacked > 0
            epoch.member.serving.end()
            epoch.copy.end_epoch()
            self._note_change(epoch)
        self.influences[epoch.copy.id][epoch.number] = epoch.copy.index

    def _note_change(self, epoch):
        epoch.contents = epoch.member.note_change(epoch.copy)
        self._deliveries |= {place: held.deliveries for place, held in epoch.contents.items()}

    def _on_appended(self, epoch, index, operations):
        def on_synced():
            epoch.synced = index

        require(epoch is self._epoch, "an entry came after its epoch")
        require(max(epoch.index, epoch.floor - 1) < index == epoch.copy.index, "a wrong index")
        epoch.index = index
        self._note_change(epoch)
        packed = epoch.member.pack(operations)
        for session in epoch.sessions.values():
            session.send_entry(index, packed, epoch.contents)
        epoch.member.sync(epoch.copy, on_synced)

    def _commit(self, epoch):
        acked = {session.copy.id: session.acked for session in epoch.sessions.values()}
        acked[epoch.copy.id] = epoch.synced
        for member, session in epoch.sessions.items():
            if session.acked >= max(epoch.commit, epoch.floor):
                self.listed = {id: each for id, each in self.listed.items() if each is not member}
                self.listed[session.copy.id] = member
        commit = min(acked.get(copy_id, -1) for copy_id in self.listed)
        if commit > epoch.commit:
            is_first, epoch.commit = epoch.commit < 0, commit
            epoch.copy.commit(commit)
            if is_first:
                epoch.member.serve(epoch.copy, epoch.number)

    def _connect(self):
        epoch = self._epoch
        if epoch is None or epoch.synced < 0:
            return
        free = [each for each in self._running() if each not in (epoch.member, *epoch.sessions)]
        for member in self.random.sample(free, min(len(free), 1)):
            usable = [copy for copy in member.copies.values() if copy.id not in self._diverged]
            listed = [copy for copy in usable if copy.id in self.listed]
            copy = (listed or usable or [member.create_copy()])[-1]
            for other in list(member.copies.values()):
                if other is not copy and other.id not in self.listed:
                    member.discard(other)
            epoch.sessions[member] = Session(self, epoch, member, copy)
            epoch.member.act(epoch.sessions[member].send_more)

    def _disconnect(self):
        self._end_session(self.random.choice(self._members))

    def _end_session(self, member):
        if self._epoch is not None and member in self._epoch.sessions:
            self._epoch.sessions.pop(member).end()

    def _unlist(self):
        epoch = self._epoch
        if epoch is not None and epoch.synced >= 0:
            present = (epoch.member, *epoch.sessions)
            self.listed = {id: member for id, member in self.listed.items() if member in present}
