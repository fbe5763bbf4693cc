"""The short form of `make faults`, and that its checks notice what they should."""

import pytest

from tests.cluster.faults.history import History, body_of
from tests.cluster.faults.run import run

pytestmark = pytest.mark.leveret_only


def test_nothing_confirmed_is_lost_in_a_few_faults(tmp_path):
    faults = ["kill-leader", "cut-leader-from-peers", "wipe-a-disk"]

    history, _ = run(tmp_path, 1, faults, lease=4)

    assert history.confirmed
    assert not list(history.violations())


@pytest.mark.parametrize(
    ("bodies", "violation"),
    [
        ([1, 2, 1, 3], None),
        ([1, 3], "1 confirmed messages are lost"),
        ([1, 3, 2], "3 of s overtook 2"),
        ([1, 2, 3, 4], "never sent"),
        ([1, 2, 3, body_of("q", "s", 3)[:-1]], "never sent"),
    ],
)
def test_a_history_is_judged(bodies, violation):
    history = History()
    history.sent = history.confirmed = {("q", "s", number) for number in (1, 2, 3)}
    for body in bodies:
        history.note_delivery("q", body if isinstance(body, bytes) else body_of("q", "s", body))

    found = list(history.violations())

    assert [violation in text for text in found] == ([True] if violation else [])
