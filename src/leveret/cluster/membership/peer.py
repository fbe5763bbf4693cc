"""What this node knows about another node."""

import math
from collections.abc import Callable

from msgspec import Struct, field

from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.control import ControlLink
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.records import MemberRecord
from leveret.cluster.metadata.operations import MetadataEntry
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal


class Heartbeat(Struct):
    """A node's state, which it sends on each control link at intervals and when it changes."""

    revision: int = 0  # The last revision that the sender has applied.
    changed_at: int = 0  # The last of those revisions that changed a key of the cluster.
    # The sender's clock. 0 means that it has withdrawn: it is paused, and nobody need wait for it.
    sent_at: float = 0
    echo: float = 0  # The last `sent_at` that the sender has heard from the receiver.
    is_paused: bool = True
    alarm: str | None = None
    # The nodes that the sender has a link with, and their revisions.
    linked_nodes: dict[str, int] = field(default_factory=dict, name="hears")
    sent_bytes: dict[str, int] = {}  # On each of its data links to the receiver, by purpose.
    # Release 0.1 sends none of the following.
    grace_period: float = field(default=0, name="grace")  # How long it may route when cut off.
    is_leaving: bool = False
    encryption: str = ""  # Of stored values: "able", or "required" once it rejects plain ones.
    absences: int = 0  # How often, on this link, it has found the receiver silent.


class Peer:
    """Another member of the cluster, whether it is running or not."""

    def __init__(
        self, name: str, record: MemberRecord, grant: LeaseGrant, now: Callable[[], float]
    ) -> None:
        self.name = name
        self._now = now

        # From the metadata store
        self.record = record
        self.timing = Timing(record.lease_seconds)  # The slower of the peer's and this node's.
        self.live_entry: MetadataEntry | None = None
        self.seen_live_at = -math.inf
        self.lease_ended_at = now()  # Its lease ended no later than this.
        self.linked_since = math.inf  # Since when it has had a `linked/` key, or then no lease.
        self.has_snapshot = False  # Its transient queues are in the store.

        # Its latest boot
        self.boot_id = ""
        self.booted_at = 0  # The revision at which that boot registered.
        self.has_boot_ended = True  # If so, this node keeps no state of that boot.

        # The links
        self.control: ControlLink | None = None
        self.data_links: dict[str, PeerConnection] = {}  # By purpose: forwarding or replication.
        self.has_initial_state = False  # All that it sends on a new link has been handled here.
        self.is_silent = False  # The link is open, but a grace period has brought no heartbeat.
        self.absences = 0  # How often that has been so on this link.
        self.absences_caught_up = 0  # The peer's count for this node, as of its last `CAUGHT_UP`.
        self.closed_last_link = False
        self.refuses_connections = False
        self.seems_dead = False  # Its process seems to have ended, judging by the two flags above.
        self.dial_error = ""
        self.redial = Signal()

        # From its heartbeats
        self.heartbeat = Heartbeat()  # The last one on the current link.
        self.heard_at = -math.inf
        self.revision = 0  # It has applied at least this one.
        self.grant = grant
        self.grace_period = self.timing.grace_period
        self.holds_publishes = False  # Its boot is known to have a `PublishHold`.
        self.stopped_routing = False  # It has withdrawn: see `Heartbeat.sent_at`.
        self.is_leaving = False  # It has said that it is stopping.

    @property
    def is_up(self) -> bool:
        """Whether this node has a control link to the peer."""
        return self.control is not None

    @property
    def is_responsive(self) -> bool:
        """Whether the peer is up, and its heartbeats arrive."""
        return self.is_up and not self.is_silent

    @property
    def is_live(self) -> bool:
        """Whether the peer has a lease in the metadata store."""
        return self.live_entry is not None

    @property
    def is_serving(self) -> bool:
        """Whether the peer is up, has sent its initial state, and is not paused."""
        return self.has_initial_state and not self.heartbeat.is_paused

    @property
    def alarm(self) -> str | None:
        return self.heartbeat.alarm

    def last_seen_at(self) -> float:
        """Return when the peer last sent a heartbeat or took a new lease."""
        return max(self.heard_at, self.seen_live_at)

    def is_recently_seen(self, now: float) -> bool:
        return now - self.last_seen_at() < self.timing.node_lease

    def is_absent(self) -> bool:
        """Return whether the peer may be running, but no longer routes on this node's echoes."""
        now = self._now()
        if not self.holds_publishes or self.is_responsive or self.is_leaving:
            return False
        is_dead = self.seems_dead and not self.is_recently_seen(now)
        return not is_dead and self.may_be_routing() and now > self.heard_at + self.grace_period

    def may_be_routing(self) -> bool:
        """Return whether a change must reach the peer before the change is confirmed."""
        if self.is_live:
            return True
        now = self._now()
        if not self.is_leaving and now < self.grace_ends_at():
            return True
        is_recent = now - self.heard_at < self.timing.node_lease
        return is_recent and not self.stopped_routing and not self.seems_dead

    def count_echo(self) -> None:
        """Extend the peer's grant by its echo, once this node has handled all that it missed."""
        heartbeat = self.heartbeat
        is_caught_up = self.has_initial_state and self.absences_caught_up >= heartbeat.absences
        if heartbeat.echo and is_caught_up:
            self.grant.extend(heartbeat.changed_at, heartbeat.echo)

    def stale_routing_ends_at(self, applied_at: float) -> float:
        """Return by when an unresponsive peer stops routing without a change. See `PublishHold`.

        `applied_at` is when this node had applied the change.
        """
        renewed_by = min(self.linked_since, math.inf if self.is_live else self.lease_ended_at)
        return max(self.heard_at, min(applied_at, renewed_by)) + self.grace_period

    def grace_ends_at(self) -> float:
        """Return by when the peer stops routing, even if it only seems dead. See `PublishHold`."""
        died_at = self.heard_at if self.seems_dead else -math.inf
        return max(self.lease_ended_at, died_at) + self.grace_period
