"""The folder `etcd` of a node's data directory."""

import contextlib
import os
import shutil
from pathlib import Path

import msgspec

from leveret.cluster.options import TlsFiles
from leveret.storage.disk import sync_directory
from leveret.storage.layout import RESTORED_MARK

_LOG_BYTES_MAX = 8 << 20
_LAST_LINE_BYTES_MAX = 500


class EtcdDirectory:
    """Holds the node's certificates, the members' addresses, and any member's data and log."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()  # A program that embeds the broker may change folder.
        self.data = path / "data"
        self.log = path / "etcd.log"
        self.tls = TlsFiles(*[str(path / name) for name in ("ca.pem", "node.pem", "node.key")])
        self._urls = path / "members"
        self._discarded = path / "discarded"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)

    def has_member(self) -> bool:
        """Return whether a member of etcd has its Raft log here."""
        return any(self.data.glob("member/wal/*.wal"))

    def is_backup(self) -> bool:
        """Return whether the node's directory is marked as restored from a backup."""
        return (self.path.parent / RESTORED_MARK).exists()

    def discard_member(self) -> None:
        """Set the member's data aside in one step, in place of any that was set aside before."""
        if self.data.exists():
            shutil.rmtree(self._discarded, ignore_errors=True)
            self.data.rename(self._discarded)
            sync_directory(self.path)

    def known_urls(self) -> list[str]:
        """Return the members' client URLs as last saved. They only add to the seeds."""
        return self._urls.read_text("ascii", "ignore").split() if self._urls.exists() else []

    def save_urls(self, urls: list[str]) -> None:
        unfinished = self._urls.with_suffix(".new")
        unfinished.write_text("\n".join(urls))
        unfinished.replace(self._urls)

    def last_error(self, log_start: int) -> str:
        """Return what etcd has logged as the cause of its exit, from that offset of its log on."""
        with self.log.open("rb") as log:
            log.seek(log_start if log_start <= self.log.stat().st_size else 0)
            lines = log.read().decode(errors="replace").splitlines() or [""]
        errors = [line for line in lines if line.startswith("panic:") or '"level":"fatal"' in line]
        line = (errors or lines)[-1]
        with contextlib.suppress(msgspec.DecodeError):
            entry = msgspec.json.decode(line, type=dict)
            line = ": ".join(str(entry[key]) for key in ("msg", "error") if key in entry)
        return line[:_LAST_LINE_BYTES_MAX]

    def limit_log(self) -> None:
        if self.log.exists() and self.log.stat().st_size > _LOG_BYTES_MAX:
            os.truncate(self.log, 0)
