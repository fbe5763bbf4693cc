"""What this node knows of another."""

import math
import time

from msgspec import Struct

from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.control import ControlLink
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.records import NodeRecord
from leveret.cluster.metadata.operations import Entry
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal


class Heartbeat(Struct):
    revision: int = 0  # That the sender has applied.
    changed_at: int = 0  # The last of those revisions that changed a key of the cluster.
    sent_at: float = 0  # By its own clock. 0 while it has withdrawn: nobody need wait for it.
    echo: float = 0  # The last `sent_at` that it has heard from the receiver.
    is_paused: bool = True
    alarm: str | None = None
    hears: dict[str, int] = {}  # The nodes that it has a link with, and their revisions.
    sent_bytes: dict[str, int] = {}  # On each of its streams to the receiver.
    # An earlier release sends none of these.
    grace: float = 0  # It stops routing within this time of being cut off.
    is_leaving: bool = False
    encryption: str = ""  # Of values in etcd: "able", or "required" once it rejects plain ones.


class Peer:
    def __init__(self, name: str, record: NodeRecord, cover: LeaseGrant) -> None:
        self.name = name
        self.record = record
        self.timing = Timing(record.lease_seconds)  # The slower of its own and ours.
        self.boot_id = ""
        self.is_gone = True  # Nothing of that boot is kept here.
        self.booted_at = 0
        self.live_entry: Entry | None = None
        self.control: ControlLink | None = None
        self.data_links: dict[str, PeerConnection] = {}  # For traffic and replication, by purpose.
        self.heartbeat = Heartbeat()  # The last on this link.
        self.revision = 0
        self.grant = cover
        self.heard_at = -math.inf
        self.seen_live_at = -math.inf
        self.lease_ended_at = time.monotonic()  # At the latest.
        self.grace_period = self.timing.grace_period
        self.has_withdrawn = False
        self.has_left = False  # It has said that it stops.
        self.has_initial_state = False  # What it sends on a new link has been handled.
        self.closed_last_link = False  # Its end closed the last link.
        self.refuses_connections = False  # Nothing listens on its port.
        self.is_dead = False
        self.dial_error = ""  # Why it could not be dialled.
        self.redial = Signal()

    @property
    def is_up(self) -> bool:
        return self.control is not None

    @property
    def is_live(self) -> bool:
        return self.live_entry is not None

    @property
    def is_serving(self) -> bool:
        return self.has_initial_state and not self.heartbeat.is_paused

    @property
    def alarm(self) -> str | None:
        return self.heartbeat.alarm

    def last_seen_at(self) -> float:
        return max(self.heard_at, self.seen_live_at)

    def may_be_routing(self) -> bool:
        """Whether a change must reach it before the change is confirmed."""
        if self.is_live:
            return True
        now = time.monotonic()
        if not self.has_left and now < self.grace_ends_at():
            return True
        is_recent = now - self.heard_at < self.timing.lease
        return is_recent and not self.has_withdrawn and not self.is_dead

    def grace_ends_at(self) -> float:
        """The time by which it has stopped routing, even if it only seems dead. See `Hold`."""
        return (
            max(self.lease_ended_at, self.heard_at if self.is_dead else -math.inf)
            + self.grace_period
        )
