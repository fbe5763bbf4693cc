"""Defining a shovel: validation, rights and TLS."""

import json
import subprocess
import sys

import msgspec
import pytest
import trustme

from leveret.broker.errors import RefusalError
from leveret.broker.records import decode_record
from leveret.plugins.shovel.definition import parse_definition
from leveret.plugins.shovel.validation import require_allowed
from tests.plugins.shovel.sides import FROM_1_0, value
from tests.support.waiting import DEADLINE_S, wait_until


def put(api, side, given):
    body = json.dumps({"value": given}).replace("HERE", f"127.0.0.1:{side.broker.port}")
    return api.send("PUT", f"parameters/shovel/{side.vhost}/s", body.encode())


def entry(vhost, given, name="s"):
    return {"component": "shovel", "vhost": vhost, "name": name, "value": given}


@pytest.fixture
def policymaker(near):
    name = near.vhost
    near.api.put(f"users/{name}", password="secret", tags="policymaker")
    rights = {"configure": "", "write": "^amq.default$", "read": "^q$"}
    near.api.put(f"permissions/{near.vhost}/{name}", **rights)
    return near.api.as_user(name)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"src_uri": None}, "`src-uri`"),
        ({"dest_uri": []}, "dest-uri"),
        ({"src_uri": "http://u:hush@HERE"}, "src-uri must look like"),
        ({"dest_uri": ["amqp://", "amqp://u:hush/hush@HERE"]}, "dest-uri must look like"),
        ({"src_uri": "amqp://127.0.0.1:hush"}, "src-uri must look like"),
        ({"src_uri": "amqp://u:hush@HERE?heartbeat=x"}, "heartbeat in src-uri"),
        ({"src_uri": "amqps://HERE?verify=no"}, "verify in src-uri"),
        ({"src_uri": "amqp://HERE?cacertfile=a"}, "needs amqps://"),
        ({"src_uri": "amqp:///absent"}, "no vhost 'absent'"),
        ({"src_queue": None}, "Must specify 'src-exchange' or 'src-queue'"),
        ({"dest_queue": "q", "dest_exchange": "x"}, "'dest-exchange' and 'dest-queue'"),
        ({"src_queue": "q" * 256}, "src-queue may have 255 bytes"),
        ({"src_qeue": "q"}, "unknown field `src-qeue`"),
        ({"ack_mode": "never"}, "ack-mode must be"),
        ({"delete_after": -1}, "src-delete-after"),
        ({"src_prefetch_count": "5"}, "src-prefetch-count"),
        ({"dest_publish_properties": {"priority": 256}}, "priority"),
        ({"dest_publish_properties": {"app_id": "é" * 200}}, "app_id"),
        ({}, "from the queue 'q' back into it"),
        ({"dest_uri": "amqp:///%2F", "dest_exchange": "", "dest_exchange_key": "q"}, "for ever"),
        ({"src_uri": "amqp://u:hush@HERE", "dest_uri": "amqp://HERE/"}, "for ever"),
        ({"src_exchange": "x", "dest_queue": None}, "from the exchange 'x' back into it"),
        ({"src_exchange": "x", "src_exchange_key": "k", "dest_exchange": "x"}, "for ever"),
        ({"src_protocol": "mqtt"}, "src-protocol must be amqp091, amqp10 or local"),
        ({"src_protocol": "amqp10", "src_address": "a"}, "src-queue does not go with"),
        ({"src_protocol": "amqp10", "src_queue": None}, "Must specify 'src-address'"),
        ({"dest_application_properties": {"a": "b"}}, "does not go with the protocol amqp091"),
        (FROM_1_0, "from the queue 'q' back into it"),
        (FROM_1_0 | {"src_uri": "amqp://HERE?sasl=x"}, "sasl in src-uri"),
        (FROM_1_0 | {"src_address": "q", "delete_after": "queue-length"}, "begins with /queues/"),
    ],
)
def test_an_invalid_shovel_is_refused_with_its_cause(near, keys, cause):
    status, reason = put(near.api, near, value("amqp://", "amqp://", **keys)).refusal
    assert (status, cause in reason, "hush" in reason) == (400, True, False), reason
    assert near.api.get(f"parameters/shovel/{near.vhost}") == []


def test_the_status_names_the_cause_and_no_password_is_shown(near, far):
    near.define(far.uri.replace(":guest@", ":hush%2F1@") + "?password=hush", near.inside)
    status = near.wait_for_reason("ACCESS_REFUSED")
    assert status["src_uri"] == far.uri.replace("guest:guest@", "")
    assert (status["state"], status["dest_queue"]) == ("starting", "q")
    listed = {key: status[key] for key in status if key not in ("component", "value")}
    assert near.api.get(f"shovels/{near.vhost}") == [listed]
    assert listed in near.api.get("shovels")
    assert "hush" not in str(status) + near.broker.log()


def test_the_command_line_defines_a_shovel(near, far):
    far.fill([b"moved"])
    given = json.dumps(value(far.uri, near.inside))
    control = [sys.executable, "-m", "leveret.cli.ctl", "--data-dir", near.broker.data_dir]
    command = [*control, "set_parameter", "-p", near.vhost, "shovel", "s", given]
    subprocess.run(command, check=True, timeout=DEADLINE_S)
    assert near.take_bodies(1) == [b"moved"]


def test_an_import_is_checked_and_declares_its_queues_first(near):
    vhost, arguments = f"{near.vhost}-new", {"x-max-length": 9}
    names = [*map(str, range(300)), "q"]
    file = {
        "vhosts": [{"name": vhost}],
        "queues": [{"vhost": vhost, "name": name, "arguments": arguments} for name in names],
    }
    invalid = file | {"parameters": [entry(vhost, {})]}
    assert "parameters[0] ('s')" in near.api.send("POST", "definitions", invalid).refusal[1]
    assert vhost not in near.api.names("vhosts")
    near.fill([b"moved"])
    shovel = entry(vhost, value(near.inside, f"amqp:///{vhost}"))
    near.api.post("definitions", **file, parameters=[shovel])
    near.wait_for_counts(0)
    queue = near.api.get(f"queues/{vhost}/q")
    assert (queue["messages"], queue["arguments"]) == (1, arguments)
    near.api.delete(f"vhosts/{vhost}")


def test_an_invalid_shovel_does_not_stop_the_start(tmp_path, new_side):
    parameters = [entry("v", "nonsense"), entry("v", value("amqp:///v", "amqp://"), "sound")]
    file = tmp_path / "definitions.json"
    file.write_text(json.dumps({"vhosts": [{"name": "v"}], "parameters": parameters}))
    own = new_side("own")
    own.broker.settings["definitions"] = file
    for _ in range(2):
        own.close()
        own.broker.stop()
        own.start_again()
        assert own.wait_for_reason("Expected `object`")["state"] == "terminated"
        wait_until(lambda: own.api.get("shovels/vhost/v/sound")["state"] == "running")
        own.broker.settings.pop("definitions", None)


def test_a_shovel_stored_without_an_owner_does_not_run():
    text = json.dumps(value("amqp://", "amqp://")).encode()
    stored = {"type": "parameter", "id": 1, "vhost": "/", "component": "shovel", "name": "s"}
    record = decode_record(msgspec.msgpack.encode(stored | {"value_json": text}))
    with pytest.raises(RefusalError, match="set it again"):
        require_allowed(parse_definition(record.value_json), record.set_by)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"src_uri": "amqp://"}, "access to vhost '/' refused"),
        ({"dest_uri": "amqp:///%2F"}, "access to vhost '/' refused"),
        ({"src_queue": "other"}, "access to queue 'other'"),
        ({"dest_exchange": "amq.topic"}, "access to exchange 'amq.topic'"),
        ({"src_uri": "amqp://guest@/"}, "act as another user"),
        ({"src_uri": "amqp://HERE"}, "log in as guest"),
        ({"src_uri": "amqp://guest:guest@/"}, "log in as guest"),
        ({"src_uri": "amqps://u:p@HERE?certfile=a.pem"}, "name a file"),
        (FROM_1_0 | {"src_uri": "amqp://u:p@HERE?sasl=anon"}, "log in anonymously"),
        (FROM_1_0 | {"src_address": "/queues/other"}, "access to queue 'other'"),
        (FROM_1_0 | {"src_address": "other"}, "so that your rights can be checked"),
        (FROM_1_0 | {"src_uri": "amqp://?hostname=vhost:/"}, "access to vhost '/' refused"),
    ],
)
def test_a_policymaker_gains_no_rights(near, policymaker, keys, cause):
    status, reason = put(policymaker, near, value(near.inside, near.inside, **keys)).refusal
    assert (status, cause in reason) == (400, True), reason


def test_a_policymakers_shovel_has_that_users_current_rights(near, policymaker):
    name = policymaker.credentials[0]
    assert put(policymaker, near, value(near.inside, near.inside, dest_queue="to")).status == 201
    near.wait_for_reason("access to queue 'to'")
    near.channel.queue_declare("to")
    near.fill([b"moved"])
    assert near.take_bodies(1, "to") == [b"moved"]
    near.api.put(f"permissions/{near.vhost}/{name}", configure="", write=".*", read="")
    near.wait_for_reason("access to queue 'q'")
    near.api.delete(f"users/{name}")
    near.wait_for_reason("does not exist")


def test_a_password_for_this_broker_is_checked(near, policymaker):
    login = f"amqp://{policymaker.credentials[0]}:{{}}@/{near.vhost}"
    near.channel.queue_declare("to")
    near.define(login.format("wrong"), near.inside, dest_queue="to")
    near.wait_for_reason("ACCESS_REFUSED")
    near.define(login.format("secret"), near.inside, dest_queue="to")
    near.wait_until_running()


def test_tls_verifies_unless_told_not_to(tmp_path, near, new_side):
    authority, files = trustme.CA(), {n: tmp_path / f"{n}.pem" for n in ("ca", "own", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    for name, issued in [
        ("own", authority.issue_cert("broker.example")),
        ("client", authority.issue_cert("client.example", common_name="guest")),
    ]:
        issued.private_key_and_cert_chain_pem.write_to_path(files[name])
    secure = new_side(
        "secure",
        tls_certificate=files["own"],
        tls_client_ca=files["ca"],
        tls_client_certificate="optional",
        tls_login_from="common_name",
        amqps_port=0,
        https_port=0,
    )
    uri = secure.broker.listener("amqps") + "v?"
    trusting = f"{uri}cacertfile={files['ca']}"
    named = f"{trusting}&server_name_indication=broker.example"
    for refused, cause in [
        (uri, "self-signed"),
        (trusting, "mismatch"),
        (trusting + "x", "No such"),
    ]:
        near.define(near.inside, refused)
        near.wait_for_reason(cause)
    by_certificate = f"{named}&certfile={files['client']}&auth_mechanism=external"
    for accepted in (named, f"{uri}verify=verify_none", by_certificate):
        near.define(near.inside, accepted)
        near.wait_until_running()
        near.fill([b"sealed"])
        assert secure.take_bodies(1) == [b"sealed"]
