"""What a member of etcd does before its node stops, so that the other members go on at once.

etcd's leader hands over. One of only two voters removes itself, or the other would have no quorum.

Invariant: the last voter stays. Only the member that the key `leaving` names may remove itself, and
another may take the key only once that member is gone. So a removal may land at any later time.
"""

import asyncio

from leveret.cluster.builtin_etcd.plan import ClusterView, successor_of
from leveret.cluster.metadata.etcd.admin import EtcdAdmin

_LEAVING_KEY = "leaving"
_POLL_SECONDS = 0.02


async def leave(local: EtcdAdmin, view: ClusterView) -> bool:
    """Prepare the member that `local` talks to for its stop. Return whether it removed itself."""
    while True:
        claim = await local.get(_LEAVING_KEY)
        _, listed = await local.members()
        status = await local.status()
        own, voters = status.header.member_id, {m.id: m for m in listed if not m.is_learner}
        if len(voters) != 2 or own not in voters:
            break
        (other,) = voters.keys() - {own}
        if claim is not None and claim.value == b"%d" % other:
            await asyncio.sleep(_POLL_SECONDS)  # Its removal needs this member's vote.
        elif await local.swap(_LEAVING_KEY, claim, b"%d" % own):
            if status.leader == own:
                await local.transfer_leadership(other)
            local.use_members(voters[other].client_urls)
            await local.remove(own)
            await local.sync()
            return True
    if len(voters) == 1:
        await local.sync()  # Or it could forget that the other voter's removal was committed.
    elif status.leader == own and (successor := successor_of(own, view)) is not None:
        await local.transfer_leadership(successor.id)
    return False
