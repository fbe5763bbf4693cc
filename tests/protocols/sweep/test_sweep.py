import pytest

from tests.protocols.sweep.running import Sweep, batches, new_broker


@pytest.mark.leveret_only
def test_no_value_causes_an_internal_error(tmp_path):
    with new_broker(tmp_path / "data") as broker:
        for play, cases in batches(seed=0, share=0.01):
            with Sweep(broker) as sweep:
                play(sweep, cases)
    assert "Traceback" not in broker.log(), broker.log()
