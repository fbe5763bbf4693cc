"""The version, tags, memory shares, login sources and the reset of samples."""

from leveret import RABBITMQ_LEVEL
from tests.management.client import Api, escaped
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until


def test_the_version_needs_no_login(api):
    assert api.anonymous().get("version") == api.get("nodes")[0]["rabbitmq_version"]
    assert api.get("version") == RABBITMQ_LEVEL


def test_tags_come_from_the_settings_until_the_parameter_is_set(tmp_path):
    with BrokerProcess(tmp_path, node_tags="zone=a, rack=7", cluster_tags="env=test") as broker:
        api, path = Api.of(broker), "global-parameters/cluster_tags"
        assert api.get("overview")["node_tags"] == {"zone": "a", "rack": "7"}
        assert api.get("overview")["cluster_tags"] == api.get(path)["value"] == {"env": "test"}
        api.put(path, value={"env": "live"})
        assert api.get("overview")["cluster_tags"] == {"env": "live"}
        api.delete(path)
        assert api.get("overview")["cluster_tags"] == {"env": "test"}


def test_relative_memory_adds_up(api):
    shares = api.get(f"nodes/{escaped(api.get('overview')['node'])}/memory/relative")["memory"]
    assert shares.pop("total") == 100
    assert sum(shares.values()) in (100, 101)


def test_logins_are_counted_by_source_without_the_names_of_unknown_users(api, new_user):
    path = f"auth/attempts/{escaped(api.get('overview')['node'])}/source"
    user = new_user("management")
    api.delete(path)
    user.get("whoami")
    for name in (user.credentials[0], "my-password"):
        assert api.as_user(name, "wrong").status("GET", "whoami") == 401
    counts = {
        row["username"]: (row["remote_address"], row["auth_attempts"], row["auth_attempts_failed"])
        for row in api.get(path)
        if row["username"] != "guest"
    }
    assert counts == {user.credentials[0]: ("127.0.0.1", 2, 1), "": ("127.0.0.1", 1, 1)}


def test_a_reset_forgets_the_samples(api):
    def times():
        overview = api.get("overview?lengths_age=600&lengths_incr=1")
        return [one["timestamp"] for one in overview["queue_totals"]["messages_details"]["samples"]]

    wait_until(lambda: len(times()) > 2)
    oldest = min(times())
    api.delete("reset")
    assert min(times()) > oldest
