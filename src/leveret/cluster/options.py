"""The settings of a cluster node."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    """The cluster's intervals and timeouts, in seconds. All derive from the node's etcd lease."""

    node_lease: int = 10

    @property
    def retry_interval(self) -> float:
        """How long to wait before retrying a request, or checking a condition again."""
        return self.node_lease / 20

    @property
    def grace_period(self) -> float:
        """How long a node may route after it was last answered. A change waits that long for it."""
        return min(self.node_lease / 4, 1)

    @property
    def heartbeat_interval(self) -> float:
        """The time between heartbeats on a link. Several must fit in a grace period."""
        return min(self.retry_interval, self.grace_period / 4)

    @property
    def renewal_interval(self) -> float:
        """The time between renewals of a healthy node's lease."""
        return self.node_lease / 5

    @property
    def failover_timeout(self) -> float:
        """How long a peer may be silent before its replicated queues go on without it."""
        return min(max(self.node_lease * 0.15, 1.5), self.node_lease * 0.3)

    @property
    def silence_timeout(self) -> float:
        """How long a peer may be silent before its links are closed."""
        return self.node_lease * 0.4

    @property
    def lag_max(self) -> float:
        """How long a node may lag behind a change that it knows of before it pauses."""
        return self.node_lease / 2

    @property
    def trusted_lease(self) -> float:
        """The part of a lease that its holder relies on. The rest allows for clock drift."""
        return self.node_lease * 0.9

    @property
    def request_timeout(self) -> float:
        """How long one server of the metadata store has to answer before the next is asked."""
        return max(self.node_lease / 5, 1)


@dataclass(frozen=True)
class TlsFiles:
    """The paths of the PEM files for one side of a TLS connection."""

    ca: str = ""
    certificate: str = ""
    key: str = ""


@dataclass(frozen=True)
class EtcdOptions:
    """How to reach etcd, and the prefix of the cluster's keys there."""

    urls: tuple[str, ...]
    prefix: str
    tls: TlsFiles = TlsFiles()
    user: str = ""
    password: str = field(default="", repr=False)
    checks_host: bool = True  # Whether a member's certificate must have the host of its URL.


@dataclass(frozen=True)
class BuiltinEtcdOptions:
    """The settings of the etcd that the nodes run themselves."""

    seeds: tuple[tuple[str, int], ...]  # Hosts and their cluster ports.
    member_count: int
    quota_bytes: int


@dataclass(frozen=True)
class ClusterOptions:
    """A node's name, secret, addresses and timing."""

    etcd: EtcdOptions
    node_name: str
    secret: str = field(repr=False)
    bind: str
    port: int
    advertised_host: str
    advertised_port: int = 0  # 0 means the port that the node listens on.
    tls: TlsFiles | None = None
    timing: Timing = Timing()
    etcd_wait_seconds: int = 60
    accepts_restored_etcd: bool = False
    builtin_etcd: BuiltinEtcdOptions | None = None
    zone: str = ""
