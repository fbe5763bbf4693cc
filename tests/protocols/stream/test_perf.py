"""`leveret perf` over the stream protocol."""

import pytest

from tests.cli.perf.test_command import COUNT, attempt, faults, leftovers, perf

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    ("options", "received"),
    [
        ("--size 16 --batch 7", COUNT),
        ("--producers 2 --queues 2 --consumers 4 --replay --confirm 50", 2 * COUNT),
        ("--behind 500 --rate 1000 --queue-argument x-max-age=1h", COUNT),
        ("--consumers 0", None),
    ],
)
def test_every_message_arrives_and_nothing_is_left(broker, options, received):
    summary = perf(broker.listener("stream"), options)
    assert (summary["counts"]["confirmed"], summary["counts"].get("received")) == (COUNT, received)
    assert (summary["lost"], faults(summary), leftovers(broker)) == (0, {}, [])


def test_it_speaks_tls(broker, authority):
    url = broker.listener("streams").replace("streams", "rabbitmq-stream+tls")
    assert perf(url, f"--size 20000 --ca-file {authority.ca_file}")["counts"]["received"] == COUNT


@pytest.mark.parametrize(
    ("login", "options", "cause"),
    [
        ("guest:wrong@", "", "authentication failure"),
        ("", "--ack each", "--ack does not go with the stream protocol"),
        ("", "--size 2000000", "does not fit in the broker's frames"),
    ],
)
def test_a_failure_is_explained(broker, login, options, cause):
    result = attempt(broker.listener("stream").replace("://", f"://{login}"), options)
    assert result.exit_code
    assert cause in result.output
