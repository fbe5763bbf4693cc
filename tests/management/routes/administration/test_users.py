import subprocess
import sys

from tests.management.client import escaped


def test_a_user_is_changed_and_deleted(api, new_user):
    user = new_user(["management", "custom"])
    name = user.credentials[0]
    assert user.get("whoami") == {
        "name": name,
        "tags": ["management", "custom"],
        "is_internal_user": True,
    }
    assert name in api.names("users/without-permissions")
    api.put(f"user-limits/{name}/max-connections", value=3)
    assert api.put(f"users/{name}", password="other", tags="monitoring") == 204
    assert api.get(f"users/{name}")["limits"] == {"max-connections": 3}
    assert api.as_user(name, "other").get("whoami")["tags"] == ["monitoring"]
    assert user.status("GET", "whoami") == 401
    api.post("users/bulk-delete", users=[name, "absent", name])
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


def test_a_protected_user_is_changed_only_through_the_control_socket(api, managed, new_user):
    user = new_user("management,protected")
    name = user.credentials[0]
    for method, path, body in (
        ("PUT", f"users/{name}", {"tags": "", "password": "other"}),
        ("DELETE", f"users/{name}", None),
        ("POST", "definitions", {"users": [{"name": name, "tags": "", "password": "other"}]}),
    ):
        answer = api.send(method, path, body)
        assert (answer.status, answer.json["code"]) == (400, "protected_user")
    api.post("definitions", users=[api.get(f"users/{name}")])  # An export still imports.
    api.post("users/bulk-delete", users=[name])
    assert user.get("whoami")["tags"] == ["management", "protected"]
    command = [sys.executable, "-m", "leveret.cli.ctl", "--data-dir", str(managed.data_dir)]
    subprocess.run([*command, "delete_user", name], check=True)
    assert api.status("GET", f"users/{name}") == 404


def test_a_user_is_created_with_a_hash_from_the_broker_and_with_permissions(api, vhost):
    hashed = api.get(f"auth/hash_password/{escaped('pä/ss')}")["ok"]
    rights = {"configure": "^a", "write": "^b", "read": "^c"}
    body = {"tags": "management", "password_hash": hashed}
    for bad in ({"absent": rights}, {vhost: rights | {"read": "("}}):
        assert api.status("PUT", f"users/{vhost}", body | {"permissions": bad}) == 400
    assert api.put(f"users/{vhost}", **body, permissions={vhost: rights}) == 201
    assert api.as_user(vhost, "pä/ss").names("vhosts") == [vhost]
    assert api.get(f"permissions/{vhost}/{vhost}").items() >= rights.items()
    api.delete(f"users/{vhost}")


def test_one_exchanges_topic_permission_is_shown(api, vhost):
    path = f"topic-permissions/{vhost}/guest"
    for exchange in "ab":
        api.put(path, exchange=exchange, write=exchange, read="")
    assert [permission["write"] for permission in api.get(f"{path}/b")] == ["b"]
    assert api.status("GET", f"{path}/c") == 404
