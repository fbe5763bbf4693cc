from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    """Every period follows from the lease. All are in seconds."""

    lease: int = 10

    @property
    def retry_interval(self) -> float:
        return self.lease / 20

    @property
    def grace_period(self) -> float:
        """How long changes of definitions still wait for a node that seems to have been killed."""
        return min(self.lease / 4, 1)

    @property
    def heartbeat_interval(self) -> float:
        """The time between heartbeats on a link. Several must fit in a grace period."""
        return min(self.retry_interval, self.grace_period / 4)

    @property
    def renewal_interval(self) -> float:
        return self.lease / 5

    @property
    def silence_timeout(self) -> float:
        """After this long, a peer's links are aborted."""
        return self.lease * 0.4

    @property
    def lag_max(self) -> float:
        """After this long behind a revision that it knows of, a node pauses."""
        return self.lease / 2

    @property
    def trusted_lease(self) -> float:
        """How long a node relies on what others count as a whole lease. Clocks drift."""
        return self.lease * 0.9

    @property
    def request_timeout(self) -> float:
        """After this long, another member of etcd is asked."""
        return max(self.lease / 5, 1)


@dataclass(frozen=True)
class TlsFiles:
    ca: str = ""
    certificate: str = ""
    key: str = ""


@dataclass(frozen=True)
class EtcdOptions:
    urls: tuple[str, ...]
    prefix: str
    tls: TlsFiles = TlsFiles()
    user: str = ""
    password: str = field(default="", repr=False)


@dataclass(frozen=True)
class ClusterOptions:
    etcd: EtcdOptions
    node_name: str
    secret: str = field(repr=False)
    bind: str
    port: int
    advertised_host: str
    advertised_port: int = 0  # 0 stands for the one that it listens on.
    tls: TlsFiles | None = None
    timing: Timing = Timing()
    etcd_wait_seconds: int = 60
    accepts_restored_etcd: bool = False
