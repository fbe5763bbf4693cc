from tests.management.routes.scraping import scrape

DASHBOARD = """
    identity_info build_info connections channels queues global_consumers global_publishers
    queue_messages_ready queue_messages_unacked connections_opened_total connections_closed_total
    channels_opened_total channels_closed_total queues_declared_total queues_created_total
    queues_deleted_total process_resident_memory_bytes resident_memory_limit_bytes
    disk_space_available_bytes process_open_fds process_max_fds global_messages_received_total
    global_messages_routed_total global_messages_confirmed_total global_messages_delivered_total
    global_messages_redelivered_total global_messages_acknowledged_total
    global_messages_unroutable_dropped_total global_messages_unroutable_returned_total
"""


def test_metrics_have_what_the_dashboard_reads_and_name_nothing(api, vhost):
    api.put(f"queues/{vhost}/private")
    before = scrape(api.anonymous())
    api.publish(vhost, "private")
    after = scrape(api.anonymous())
    assert {(f"rabbitmq_{name}", None) for name in DASHBOARD.split()} <= after.keys()
    for name in ("rabbitmq_queue_messages_ready", "rabbitmq_global_messages_received_total"):
        assert after[name, None] == before[name, None] + 1
    text = api.anonymous().send("GET", "/metrics").body.decode()
    assert [word for word in (vhost, "private", "guest") if word in text] == []


def test_series_for_each_queue_on_request(api, vhost, open_channel):
    name = 'a"b\\c'
    open_channel().queue_declare(name)
    api.publish(vhost, name)
    assert scrape(api, "/metrics/per-object")["rabbitmq_queue_messages_ready", name] == 1
    detailed = "/metrics/detailed?family=queue_coarse_metrics&vhost="
    assert {key[0]: value for key, value in scrape(api, detailed + vhost).items() if key[1]} == {
        "rabbitmq_detailed_queue_messages": 1,
        "rabbitmq_detailed_queue_messages_delayed": 0,
        "rabbitmq_detailed_queue_messages_ready": 1,
        "rabbitmq_detailed_queue_messages_unacked": 0,
    }
    assert not any(queue for _, queue in scrape(api, detailed + "absent"))


def test_publishes_in_confirm_mode_are_counted_apart(api, vhost, open_channel):
    confirming = open_channel()
    plain, before = confirming.connection.channel(), scrape(api)
    plain.basic_publish("", "q", b"")
    plain.queue_declare("q")
    for _ in range(2):
        confirming.basic_publish("", "q", b"")
    api.publish(vhost, "q")
    after = scrape(api)
    keys = [(f"rabbitmq_global_messages_{n}_total", None) for n in ("received", "received_confirm")]
    assert [after[key] - before[key] for key in keys] == [4, 3]
    stats = api.get(f"vhosts/{vhost}")["message_stats"]
    assert (stats["publish"], stats["deliver_get"], "publish_confirm" in stats) == (4, 0, False)
