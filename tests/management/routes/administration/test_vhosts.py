def test_a_vhost_admits_its_creator_and_keeps_what_a_put_leaves_out(api, vhost):
    assert api.get(f"permissions/{vhost}/guest")["configure"] == ".*"
    assert api.put(f"vhosts/{vhost}", description="d", tags="a, b") == 204
    api.put(f"vhost-limits/{vhost}/max-queues", value=0)
    api.put(f"vhosts/{vhost}", default_queue_type="quorum")
    metadata = {"description": "d", "tags": ["a", "b"], "default_queue_type": "quorum"}
    assert api.get(f"vhosts/{vhost}")["metadata"] == metadata
    assert api.get(f"vhost-limits/{vhost}") == [{"vhost": vhost, "value": {"max-queues": 0}}]
    assert api.status("PUT", f"queues/{vhost}/q") == 400
    api.delete(f"vhost-limits/{vhost}/max-queues")
    assert api.get(f"vhost-limits/{vhost}") == []
