"""Snapshots of a cluster's etcd. The cluster id stays, as it does with the same members."""

import shutil
import tempfile
from pathlib import Path

from tests.cluster.etcd import EtcdProcess

_BUMP = 100


class Snapshot:
    """A copy of etcd's data directory."""

    def __init__(self, cluster):
        self._etcd, self._folder = cluster.etcd, cluster.folder
        self._copy = Path(tempfile.mkdtemp(dir=cluster.folder)) / "etcd"
        self._etcd.freeze()
        shutil.copytree(self._folder / "etcd", self._copy)
        self._etcd.thaw()

    def restore(self, bump):
        """Restart etcd from the copy. `bump` imitates `--bump-revision` and `--mark-compacted`."""
        newest = self._etcd.revision()
        self._etcd.stop()
        self._etcd.wipe()
        shutil.copytree(self._copy, self._folder / "etcd")
        if bump:
            with EtcdProcess(self._folder) as hidden:  # On a port that no node knows.
                for _ in range(newest - hidden.revision() + _BUMP):
                    hidden.ask("kv/put", key=b"bump")
                hidden.compact()
        self._etcd.start()
