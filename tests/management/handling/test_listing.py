"""Sorting, filtering, paging and columns of lists."""

import pytest


@pytest.fixture
def queues(api, vhost):
    for name, messages in (("beta", 2), ("Alpha", 0), ("gamma", 1), ("delta", 3)):
        api.put(f"queues/{vhost}/{name}", arguments={"rank": messages or "none"})
        for _ in range(messages):
            api.publish(vhost, name)
    return f"queues/{vhost}"


def test_sorting_and_filtering(api, queues):
    for query, names in {
        "": "Alpha beta delta gamma",
        "sort=messages&sort_reverse=true": "delta beta gamma Alpha",
        "sort=message_stats.publish": "Alpha gamma beta delta",
        "sort=arguments.rank": "gamma beta delta Alpha",
        "sort=nothing.here": "Alpha beta delta gamma",
        "name=alp": "Alpha",
        "name=%5E(a|b)&use_regex=true": "Alpha beta",
        "name=%5E(a|b)": "",
    }.items():
        assert api.names(f"{queues}?{query}") == names.split(), query


def test_paging(api, queues):
    assert api.get(f"{queues}?page=2&page_size=2&name=[bdg]&use_regex=true&columns=name") == {
        "total_count": 4, "filtered_count": 3, "item_count": 1, "page": 2, "page_size": 2,
        "page_count": 2, "items": [{"name": "gamma"}],
    }  # fmt: skip
    assert api.get(f"{queues}?page=1&pagination=false&name=zzz")["items"] == []


def test_bad_queries(api, queues):
    for query, error in {
        "page=2": "page_out_of_range",
        "page=0": "invalid_pagination_parameters",
        "page=1&page_size=501": "invalid_pagination_parameters",
        "page=x": "bad_request",
        "name=(&use_regex=true": "bad_request",
        "lengths_age=60&lengths_incr=0": "invalid_range_parameters",
        "lengths_age=3600&lengths_incr=1": "invalid_range_parameters",
    }.items():
        answer = api.send("GET", f"{queues}?{query}")
        assert (answer.status, answer.json["error"]) == (400, error), query


def test_a_pattern_that_would_never_end_is_refused(api, vhost):
    api.put(f"queues/{vhost}/{'a' * 200}b")
    assert api.status("GET", f"queues/{vhost}?name=^(a|aa)%2B$&use_regex=true") == 400


def test_columns(api, queues):
    columns = "columns=name,message_stats.publish,arguments.absent,absent"
    beta = {"name": "beta", "message_stats": {"publish": 2}, "arguments": {}}
    assert api.get(f"{queues}?{columns}")[1] == beta
    assert api.get(f"{queues}/beta?{columns}") == beta


def test_without_stats(api, vhost, queues):
    whole = api.get(queues)[1]
    brief = api.get(f"{queues}?disable_stats=true")[1]
    counted = api.get(f"{queues}?disable_stats=true&enable_queue_totals=true")[1]
    assert "messages" not in brief
    assert counted["messages"] == 2
    assert brief.items() <= counted.items() <= whole.items()
    assert "message_stats" not in api.get(f"exchanges/{vhost}?disable_stats=true")[0]


def test_rates_and_samples(api, vhost, new_user, queues):
    api.put(f"queues/{vhost}/idle")
    queue = api.get(f"{queues}/delta?lengths_age=60&lengths_incr=5")
    assert queue["message_stats"]["publish_details"]["rate"] > 0
    assert queue["messages_details"]["samples"][0]["sample"] == 3
    assert api.get(f"{queues}/idle")["message_stats"]["publish_details"] == {"rate": 0}
    overview = new_user("management", vhost).get("overview?msg_rates_age=60&msg_rates_incr=5")
    assert overview["message_stats"]["publish_details"]["samples"][0]["sample"] == 6
    assert (overview["queue_totals"]["messages"], overview["object_totals"]["queues"]) == (6, 5)


def test_a_long_list_is_streamed_whole_and_in_order(api, vhost):
    names = [f"q{number * 7919 % 5000}" for number in range(5000)]
    api.post(f"definitions/{vhost}", queues=[{"name": name, "durable": False} for name in names])
    answer = api.send("GET", f"queues/{vhost}?columns=name&sort=messages")
    assert answer.headers["Transfer-Encoding"] == "chunked"
    assert [queue["name"] for queue in answer.json] == sorted(names)
    assert api.status("HEAD", f"queues/{vhost}") == 200


def test_an_early_page_of_a_long_list_is_that_of_the_whole(api, vhost):
    names = [f"q{number * 7919 % 1201:04}" for number in range(1201)]
    api.post(f"definitions/{vhost}", queues=[{"name": name, "durable": False} for name in names])
    for name in names[::100] + names[::300]:
        api.publish(vhost, name)
    for order in ("", "sort=messages", "sort=name", "sort=message_stats.ack_details.rate"):
        for reverse in ("true", "false"):
            path = f"queues/{vhost}?columns=name&{order}&sort_reverse={reverse}"
            whole = api.get(path)
            for page in (1, 3):
                shown = api.get(f"{path}&page={page}&page_size=7")["items"]
                assert shown == whole[7 * page - 7 : 7 * page], path


def test_search_reads_what_names_an_item(api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "Billing"})
    for name in ("in", "out"):
        channel.queue_declare(name)
        channel.queue_bind(name, "amq.topic", f"{name}.Key")
        channel.basic_consume(name, print, consumer_tag=f"{name}-tag")

    def count(path):
        return len(api.get(path))

    assert [count(f"bindings/{vhost}?{q}") for q in ("", "explicit=true", "search=in.k")] == [
        4,
        2,
        1,
    ]
    assert [count(f"consumers/{vhost}?search={text}") for text in ("out-", "billing")] == [1, 2]
    assert [count(f"vhosts/{vhost}/connections?search={text}") for text in ("bill", "?")] == [1, 0]
    assert api.get("users?search=rabbit_password") == []
