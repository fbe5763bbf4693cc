import pytest

from leveret.management.routes.topology.maps import EDGES_MAX, NODES_MAX


def ways(drawn):
    names = [node["name"] for node in drawn["nodes"]]
    return {(names[e["source"]], e["via"], names[e["destination"]]) for e in drawn["edges"]}


def test_the_map_has_every_route_or_those_of_one_queue_or_exchange(api, vhost, open_channel):
    channel = open_channel()
    channel.exchange_declare("events", "topic", arguments={"alternate-exchange": "amq.fanout"})
    channel.queue_declare("orders", arguments={"x-dead-letter-exchange": "events"})
    to_mail = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "mail"}
    channel.queue_declare("alone", arguments=to_mail)
    channel.queue_declare("mail")
    channel.queue_bind("orders", "events", "order.*")
    channel.queue_bind("mail", "amq.direct", "mail")
    of_events = {
        ("events", "binding", "orders"),
        ("events", "alternate", "amq.fanout"),
        ("orders", "dead_letter", "events"),
    }
    of_mail = {("amq.direct", "binding", "mail")}
    whole = api.get(f"map/{vhost}")
    by_name = {("", "default", "alone"), ("alone", "dead_letter", "mail")}
    assert (ways(whole), whole["truncated"]) == (of_events | of_mail | by_name, False)
    assert ways(api.get(f"map/{vhost}?exchange=events")) == of_events
    assert ways(api.get(f"map/{vhost}?queue=mail")) == of_mail | {("alone", "dead_letter", "mail")}
    assert ("events", "alternate", "amq.fanout") in ways(
        api.get(f"map/{vhost}?exchange=amq.fanout")
    )
    assert api.status("GET", f"map/{vhost}?queue=absent") == 404
    assert api.status("GET", f"map/{vhost}?queue=mail&exchange=events") == 400


@pytest.mark.parametrize(("queues", "keys"), [(NODES_MAX + 1, 1), (1, EDGES_MAX + 1)])
def test_the_map_is_bounded(api, vhost, queues, keys):
    names = [f"q{number}" for number in range(queues)]
    binding = {"source": "amq.direct", "destination_type": "queue"}
    api.post(
        f"definitions/{vhost}",
        queues=[{"name": name} for name in names],
        bindings=[
            binding | {"destination": name, "routing_key": str(key)}
            for name in names
            for key in range(keys)
        ],
    )
    drawn = api.get(f"map/{vhost}")
    assert drawn["truncated"]
    sizes = len(drawn["nodes"]), len(drawn["edges"])
    assert sizes == ((NODES_MAX, NODES_MAX - 1) if keys == 1 else (2, EDGES_MAX))
