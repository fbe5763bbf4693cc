def test_a_user_is_changed_and_deleted(api, new_user):
    user = new_user(["management", "custom"])
    name = user.credentials[0]
    assert user.get("whoami") == {"name": name, "tags": ["management", "custom"]}
    assert name in api.names("users/without-permissions")
    api.put(f"user-limits/{name}/max-connections", value=3)
    assert api.put(f"users/{name}", password="other", tags="monitoring") == 204
    assert api.get(f"users/{name}")["limits"] == {"max-connections": 3}
    assert api.as_user(name, "other").get("whoami")["tags"] == ["monitoring"]
    assert user.status("GET", "whoami") == 401
    assert api.status("POST", "users/bulk-delete", {"users": [name, "absent"]}) == 400
    api.post("users/bulk-delete", users=[name, name])
    assert api.status("GET", f"users/{name}") == 404


def test_topic_permissions_bind_a_publish(api, vhost, new_user):
    user = new_user("management", vhost)
    path = f"topic-permissions/{vhost}/{user.credentials[0]}"
    assert api.put(path, exchange="amq.topic", write="^mine", read="") == 201
    message = {"routing_key": "theirs", "payload": ""}
    assert user.status("POST", f"exchanges/{vhost}/amq.topic/publish", message) == 401
    assert api.status("DELETE", f"{path}/other") == 404
    api.delete(path)
    assert user.status("POST", f"exchanges/{vhost}/amq.topic/publish", message) == 200
