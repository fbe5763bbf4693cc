"""`leveret perf` against a real broker, and against a proxy that spoils what it delivers."""

import json
import signal
import socket
import subprocess
import time

import pika
import pytest
import trustme
from click.testing import CliRunner
from pika import spec

from leveret.cli.main import main
from tests.cli.perf.proxy import changing, proxy
from tests.management.client import Api
from tests.support.messaging import depth
from tests.support.process import BrokerProcess
from tests.support.running import LEVERET
from tests.support.waiting import DEADLINE_S
from tests.support.wire import method_frame

pytestmark = pytest.mark.leveret_only

COUNT = 300
FAULTS = ("lost", "duplicated", "out_of_order", "unexpected", "nacked", "returned", "unconfirmed")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("perf"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "it.pem")
    with BrokerProcess(folder / "data", tls_certificate=folder / "it.pem", amqps_port=0) as broker:
        broker.ca_file = folder / "ca.pem"
        yield broker
    assert "Traceback" not in broker.log()


def attempt(url, options):
    words = ["perf", url, "--timeout", str(DEADLINE_S), *options.split()]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def perf(url, options="", status=0):
    result = attempt(url, f"--json --count {COUNT} {options}")
    assert result.exit_code == status, result.output
    summary = json.loads(result.stdout)
    assert summary["ok"] == (status == 0)
    return summary


def faults(summary):
    return {name: summary[name] for name in FAULTS if summary[name]}


def leftovers(broker):
    listed = [item for kind in ("queues", "exchanges") for item in Api(broker.http_url).get(kind)]
    return [item["name"] for item in listed if item["name"].startswith("leveret-perf")]


@pytest.mark.parametrize(
    "options",
    [
        "--size 16",
        "--size 140000 --confirm --in-flight 10",
        "--persistent --confirm 7 --ack each --changing-headers --quorum",
        "--producers 3 --consumers 2 --queues 5 --ack 10 --prefetch 10",
        "--channels 4 --queues 3 --consumers 2 --ack shuffled",
        "--exchange direct --queues 3 --keys 7 --idle-queues 5 --idle-bindings 5",
        "--exchange topic --queues 3 --keys 1000 --idle-queues 5 --mandatory",
        "--exchange headers --queues 3 --keys 5 --idle-bindings 5",
        "--exchange x-delayed-message -H x-delay:=1",
        "--priority 9 --ttl 600000 --backlog --confirm 50",
        "--tx 70 --producers 2 --in-flight 20 --persistent",
        "--get --queues 2 --ack each",
        "--queue-argument x-message-groups:=true -H x-group-id={key} --keys 100 --ack shuffled",
        "--queue-argument x-message-deduplication:=true -H x-deduplication-header={number}"
        " --producers 2 --backlog",
        "--rate 100000",
        "--protocol amqp10 --size 16",
        "--protocol amqp10 --size 140000 --confirm 5 --persistent --ack each --changing-headers",
        "--protocol amqp10 --exchange topic --queues 3 --keys 7 --ack 7 --prefetch 20 --priority 3",
    ],
)
def test_every_message_arrives_and_nothing_is_left(broker, options):
    summary = perf(broker.url, options)
    assert summary["counts"]["published"] == summary["counts"]["received"] == COUNT
    assert (faults(summary), summary["lost"]) == ({}, 0)
    assert list(summary["latency_us"].values()) == sorted(summary["latency_us"].values())
    assert leftovers(broker) == []


def test_a_fan_out_counts_every_copy(broker):
    summary = perf(broker.url, "--exchange fanout --queues 3 --consumers 2 --producers 2")
    assert summary["counts"] == {"published": COUNT, "received": 3 * COUNT}


def test_tls_carries_bodies_of_many_records(broker):
    options = f"--ca-file {broker.ca_file} --size 50000 --broker-pid {broker.pid}"
    summary = perf(broker.listener("amqps"), options)
    assert summary["counts"]["received"] == COUNT
    assert summary["broker_memory_mb"] > 0


@pytest.mark.parametrize("what", ["connections", "queues", "durable-queues"])
def test_churn(broker, what):
    summary = perf(broker.url, f"--churn {what} --producers 3 --count 20")
    assert list(summary["counts"].values()) == [20]
    assert leftovers(broker) == []


def test_a_run_keeps_to_its_vhost_and_leaves_a_queue_with_its_prefix_alone(broker):
    api = Api(broker.http_url)
    api.put("vhosts/a%2Fb")
    api.put("permissions/a%2Fb/guest", configure="^orders", write=".*", read="^orders")
    url = f"{broker.url}a%2Fb"
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.queue_declare("orders")
        channel.basic_publish("", "orders", b"mine")
        assert "ACCESS_REFUSED" in attempt(url, "--count 1").stderr
        perf(url, "--prefix orders")
        assert depth(channel, "orders") == 1
    assert [queue["name"] for queue in api.get("queues/a%2Fb")] == ["orders"]


def swap_10_and_11(held):
    def change(number, unit):
        held.append(unit)
        return b"" if number == 10 else unit + held[10] if number == 11 else unit

    return change


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda n, unit: b"" if n in (0, 7, COUNT - 1) else unit, {"lost": 3}),
        (lambda n, unit: unit * 2 if n in (5, COUNT - 1) else unit, {"duplicated": 2}),
        (lambda n, unit: unit * {3: 0, 4: 2}.get(n, 1), {"lost": 1, "duplicated": 1}),
        (swap_10_and_11([]), {"out_of_order": 1}),
        (
            lambda n, unit: unit[:-9] + b"\x7f" * 8 + unit[-1:] if n == 5 else unit,
            {"lost": 1, "unexpected": 1},
        ),
    ],
)
def test_faulty_deliveries_are_counted(broker, change, expected):
    with proxy(broker.port, changing(spec.Basic.Deliver, change)) as url:
        summary = perf(broker.url, f"--consumer-url {url} --size 16 --timeout 1", status=3)
    assert faults(summary) == expected


@pytest.mark.parametrize("consuming", ["--backlog", "--consumers 0"])
def test_a_nacked_message_is_not_lost(broker, consuming):
    full = "--queue-argument x-max-length:=100 --queue-argument x-overflow=reject-publish"
    summary = perf(broker.url, f"{full} --confirm 30 {consuming}", status=3)
    assert faults(summary) == {"nacked": COUNT - 100}
    assert summary["counts"]["confirmed"] == 100


def test_with_no_consumer_the_queues_must_hold_everything(broker):
    assert perf(broker.url, "--consumers 0 --queues 2")["lost"] == 0
    short = "--consumers 0 --queue-argument x-max-length:=100 --timeout 1"
    assert faults(perf(broker.url, short, status=3)) == {"lost": COUNT - 100}


def test_the_brokers_frame_size_is_kept(broker):
    tune = method_frame(0, spec.Connection.Tune(channel_max=2, frame_max=4096, heartbeat=60))
    with proxy(broker.port, changing(spec.Connection.Tune, lambda *_: tune)) as url:
        assert perf(broker.url, f"--producer-url {url} --size 10000")["lost"] == 0
        assert "allows 2 channels" in attempt(url, "--channels 3").stderr
        assert "do not fit" in attempt(url, f"-H long={'x' * 5000}").stderr
    assert leftovers(broker) == []


def test_a_lost_connection_gives_the_summary_and_the_cause(broker):
    hang_up = changing(spec.Basic.Deliver, lambda n, unit: None if n == 100 else unit)
    with proxy(broker.port, hang_up) as url:
        summary = perf(url, status=1)
    assert summary["error"].startswith(f"lost {url[:-1]}")
    assert summary["lost"] is None
    assert leftovers(broker) == []


def test_a_broker_that_blocks_is_named_and_not_blamed_for_loss(broker):
    blocked = method_frame(0, spec.Connection.Blocked("low on disk"))
    with proxy(broker.port, changing(spec.Basic.Ack, lambda *_: blocked)) as url:
        summary = perf(broker.url, f"--producer-url {url} --confirm --timeout 1", status=1)
    assert summary["error"] == "the broker still blocks publishers: low on disk"
    assert summary["lost"] is None


@pytest.mark.parametrize(
    ("method", "options"), [("Deliver", "--in-flight 10"), ("Ack", "--confirm")]
)
def test_a_stall_beyond_the_timeout_is_no_loss_and_does_not_end_the_run(broker, method, options):
    def stall(number, unit):
        time.sleep(1.5 if number == 0 else 0)
        return unit

    with proxy(broker.port, changing(getattr(spec.Basic, method), stall)) as url:
        summary = perf(url, f"{options} --timeout 0.5")
    assert set(summary["counts"].values()) == {COUNT}


def test_a_count_that_was_not_reached_is_no_success(broker):
    pause = method_frame(1, spec.Channel.Flow(False))
    pausing = changing(spec.Confirm.SelectOk, lambda _, unit: pause + unit)
    with proxy(broker.port, pausing, method_frame(1, spec.Channel.FlowOk(False))) as url:
        summary = perf(broker.url, f"--producer-url {url} --confirm --timeout 0.1", status=1)
    assert summary["error"] == "publishing stood still after 0 messages"


def test_a_delay_beyond_the_timeout_is_no_loss(broker):
    summary = perf(broker.url, "--exchange-type x-delayed-message -H x-delay:=1200 --timeout 0.8")
    assert summary["counts"]["received"] == COUNT


def test_ctrl_c_gives_the_summary_and_cleans_up(broker):
    command = [*LEVERET, "perf", broker.url, "--duration", "0", "--rate", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Leveret")
            assert "received" in process.stdout.readline()
            assert len(leftovers(broker)) == 1
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=DEADLINE_S)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "every message arrived once and in order" in output
    assert leftovers(broker) == []


def test_no_error_shows_the_password(broker):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        causes = {
            f"127.0.0.1:{broker.port}/": "ACCESS_REFUSED",
            f"127.0.0.1:{unused.getsockname()[1]}/": "cannot connect",
            broker.http_url.removeprefix("http://"): "lost amqp://127.0.0.1",
            "127.0.0.1:port/": "must look like",
        }
        for where, cause in causes.items():
            result = attempt(f"amqp://guest:hunter2@{where}", "--json")
            assert (result.exit_code, result.stdout) == (1, "")
            assert cause in result.stderr
            assert "hunter2" not in result.stderr
    assert "hunter2" not in attempt(broker.url, "amqp://guest:hunter2@127.0.0.1/").output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--size 15", "from 16 to"),
        ("--rate nan", "must be a number"),
        ("--ack often", "auto, each, shuffled"),
        ("--ack 20 --prefetch 10", "deliveries would stop"),
        ("--confirm 1 --tx 1", "not both"),
        ("--backlog", "needs --count"),
        ("--keys 2", "needs an --exchange-type"),
        ("--exchange-type headers -H queue=a", "routes by the header queue"),
        ("--churn queues --rate 5", "--rate does not go with --churn"),
    ],
)
def test_wrong_usage_is_explained(broker, options, cause):
    result = attempt(broker.url, options)
    assert result.exit_code == 2
    assert cause in result.stderr
