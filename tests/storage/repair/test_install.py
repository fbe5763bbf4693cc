"""A repair can be interrupted."""

import os
import shutil

import pytest

from tests.storage.repair.steps import check_in_process, repair_in_process, stored_digests
from tests.support.files import fingerprint, flip
from tests.support.running import KIB, bodies_in, fill, leveret, padded, refusal, store

pytestmark = pytest.mark.leveret_only


def test_a_repair_can_be_killed_at_any_step_and_run_again(broker, data_dir, tmp_path, monkeypatch):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies)
    channel = broker.restart("stop").channel()
    store(channel, "q", b"lost with its batch", b"in the journal")
    broker.kill()
    for left_behind in ("reserve", "control.sock"):
        (data_dir / left_behind).unlink(missing_ok=True)
    flip(data_dir / "segments", bodies[0])
    flip(data_dir / "journal", b"lost with its batch")
    before, moments = stored_digests(data_dir), []

    def after_a_copy(change):
        def copy_and_change(*arguments, **options):
            moments.append(shutil.copytree(data_dir, tmp_path / f"moment-{len(moments)}"))
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "fsync", "fdatasync"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        repair_in_process(data_dir)

    halfway = [moment for moment in moments if "interrupted" in check_in_process(moment).text]
    refused = refusal(leveret("serve", "--data-dir", halfway[-1], "--amqp-port", 0))
    assert refused.endswith("see 'leveret check --repair'")
    for moment in moments:
        assert repair_in_process(moment).is_sound
        assert check_in_process(moment).text == f"{moment} is sound: 85 messages in 1 queue."
        assert before <= set(fingerprint(moment).values())
        assert not (moment / "repairing").exists()
    shutil.rmtree(data_dir)
    halfway[len(halfway) // 2].rename(data_dir)
    assert bodies_in(broker.start(), "q") == [*bodies[16:], b"in the journal"]
