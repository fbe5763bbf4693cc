"""etcd's calls for its own members and their storage. Only the built-in etcd uses them."""

from leveret.cluster.metadata.etcd.gateway import Gateway
from leveret.cluster.metadata.etcd.replies import EtcdMember, KeyValue, Reply
from leveret.cluster.metadata.etcd.requests import RequestEncoder
from leveret.cluster.metadata.operations import Delete, Put, Unchanged
from leveret.cluster.options import EtcdOptions, Timing

_SLOW_SECONDS = 60


class EtcdAdmin:
    """Sends those calls to the members in `options`, or to those that `use_members` names."""

    def __init__(self, options: EtcdOptions, timing: Timing) -> None:
        self._encoder = RequestEncoder(options.prefix)
        self._timeout = timing.request_timeout
        self._gateway = Gateway(options, connect_seconds=self._timeout / 2)
        self.use_members = self._gateway.use_members
        self.close = self._gateway.close

    async def get(self, key: str) -> KeyValue | None:
        """Return a key's entry. The answer also shows that etcd has a quorum."""
        found = (await self._gateway.read("kv/range", self._encoder.key(key), self._timeout)).kvs
        return found[0] if found else None

    async def swap(self, key: str, old: KeyValue | None, value: bytes) -> bool:
        """Write a key if it is still as `get` returned it, and return whether it was."""
        request = {
            "compare": [self._encoder.compare(Unchanged(key, old.mod_revision if old else 0))],
            "success": [self._encoder.operation(Put(key, value))],
        }
        return (await self._gateway.write("kv/txn", request, self._timeout)).succeeded

    async def sync(self) -> None:
        """Make a write that changes no key. Only with one is the commit index stored."""
        request = {"success": [self._encoder.operation(Delete(""))]}
        await self._gateway.write("kv/txn", request, self._timeout)

    async def members(self) -> tuple[int, list[EtcdMember]]:
        """Return the current revision, and the members at that revision or later."""
        while True:
            # etcd 3.4 lists what the member that answers has applied, however old that is.
            read = await self._gateway.read("kv/range", self._encoder.key(""), self._timeout)
            reply = await self._gateway.read("cluster/member/list", {}, self._timeout)
            if reply.header.member_id == read.header.member_id:
                return read.header.revision, reply.members

    async def add_learner(self, peer_url: str) -> list[EtcdMember]:
        """Add a member that does not vote yet, and return all the members."""
        request = {"peerURLs": [peer_url], "isLearner": True}
        return (await self._gateway.write("cluster/member/add", request, self._timeout)).members

    async def promote(self, member: int) -> None:
        """Let a learner vote. etcd refuses until the learner has caught up."""
        await self._gateway.write("cluster/member/promote", {"ID": str(member)}, self._timeout)

    async def remove(self, member: int) -> None:
        await self._gateway.write("cluster/member/remove", {"ID": str(member)}, self._timeout)

    async def set_peer_url(self, member: int, peer_url: str) -> None:
        request = {"ID": str(member), "peerURLs": [peer_url]}
        await self._gateway.write("cluster/member/update", request, self._timeout)

    async def transfer_leadership(self, member: int) -> None:
        """Make another member the leader. Only the leader takes this call."""
        request = {"targetID": str(member)}
        await self._gateway.write("maintenance/transfer-leadership", request, self._timeout)

    async def status(self) -> Reply:
        """Return the leader, and the size of the database of the member that answers."""
        return await self._gateway.read("maintenance/status", {}, self._timeout)

    async def compact(self, revision: int) -> None:
        request = {"revision": revision, "physical": True}
        await self._gateway.write("kv/compaction", request, _SLOW_SECONDS)

    async def defragment(self) -> None:
        """Shrink the database of the member that answers, which serves nobody meanwhile."""
        await self._gateway.write("maintenance/defragment", {}, _SLOW_SECONDS)

    async def clear_space_alarms(self) -> None:
        listed = await self._gateway.read("maintenance/alarm", {"action": "GET"}, self._timeout)
        for alarm in listed.alarms:
            if alarm.alarm == "NOSPACE":
                request = {"action": "DEACTIVATE", "alarm": "NOSPACE", "memberID": alarm.member_id}
                await self._gateway.write("maintenance/alarm", request, self._timeout)
