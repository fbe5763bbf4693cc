"""Gives each node of a cluster a copy of the others' entries, which outlives their disks.

A node that is down misses the copies of that time. A search asks all nodes, so any one suffices.
"""

from functools import partial

from leveret.cluster.membership.members import Members
from leveret.management.audit.audit_log import AuditLog

_TOPIC = "audit.copies"  # Release 0.1 ignores it.


def exchange_copies(audit: AuditLog, members: Members) -> None:
    audit.copy_to_peers = partial(members.broadcast, _TOPIC)
    members.handle(_TOPIC, dict[str, list[bytes]], lambda _, lines: audit.add_copies(lines))
