"""The record of rollbacks, and how copies of the metadata are compared."""

import json

import msgspec
import pytest

from leveret.cluster.restore.rollbacks import MetadataVersion, Rollback, RollbackLog

pytestmark = pytest.mark.leveret_only


def test_the_log_keeps_its_stored_field_names():
    version = {"gap": 1, "changed_at": 2, "writers": {"n1": 2}, "is_whole": False}
    rollback = {"number": 3, "revision": 4, "found": version, "written": None, "repaired_at": 5}
    stored = {"gaps": [rollback], "repair_revisions": [5]}
    found = MetadataVersion(rollback=1, changed_at=2, writers={"n1": 2}, is_complete=False)
    log = RollbackLog([Rollback(3, 4, found, repaired_at=5)], [5])
    assert json.loads(msgspec.json.encode(log)) == stored
    assert msgspec.convert(stored, RollbackLog) == log


def test_a_later_rollback_outranks_a_later_change_which_outranks_completeness():
    ranked = [
        MetadataVersion(rollback=1, changed_at=5, is_complete=False),
        MetadataVersion(rollback=1, changed_at=5, is_complete=True),
        MetadataVersion(rollback=1, changed_at=6, is_complete=False),
        MetadataVersion(rollback=2, changed_at=1, is_complete=False),
    ]
    for rank, version in enumerate(ranked):
        preferred = [version.is_preferred_to(other) for other in ranked]
        assert preferred == [rank > other for other in range(len(ranked))]
