"""How the HTTP API reads and changes the settings of its running node. The server implements it."""

from pathlib import Path
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from leveret.broker.events.actor import Actor

LogLevel = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency", "none"
]


class Threshold(Struct, forbid_unknown_fields=True):
    """An alarm's threshold: `absolute` in bytes, or `relative` to the machine's memory."""

    absolute: Annotated[int, Meta(ge=0, le=1 << 60)] | None = None
    relative: Annotated[float, Meta(ge=0, le=1000)] | None = None


class SettingChange(Struct):
    """A setting that a reload has changed. Its values are empty if they are secret."""

    name: str
    old: str
    new: str


class ReloadResult(Struct):
    """The outcome of a reload.

    `overridden` are the settings that keep a value that was set through the API.
    """

    changed: list[SettingChange]
    needs_restart: list[str]
    overridden: list[str]
    certificates: list[str]  # The settings whose files were loaded again.


class LiveSettings(Protocol):
    """The settings in force. A change lasts until the node stops, and affects no other node."""

    host_names: frozenset[str]  # `http_host_names`, in lower case.
    certificate_path: Path | None  # The server's own, if it serves TLS.
    cluster_certificate_paths: list[Path]  # The certificates that it shows to peers and to etcd.
    needs_restart: list[str]  # As of the last reload that succeeded.
    reload_problem: str  # Why the last reload failed, or empty.

    def log_level(self) -> str: ...

    async def reload(self, actor: Actor, *, drops_overrides: bool = False) -> ReloadResult:
        """Read the settings and certificates again. If any is bad, change nothing and refuse."""

    def set_log_level(self, level: LogLevel, actor: Actor) -> None: ...

    async def set_disk_free_limit(self, threshold: Threshold, actor: Actor) -> None:
        """Set the limit, and return once the alarm agrees with it."""

    def set_memory_high_watermark(self, threshold: Threshold, actor: Actor) -> None: ...
