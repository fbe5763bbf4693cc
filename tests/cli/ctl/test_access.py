"""leveretctl's verbs for users, virtual hosts, permissions and limits."""

import pytest
from pika.exceptions import ProbableAuthenticationError

pytestmark = pytest.mark.leveret_only


def test_a_user_is_added_changed_and_deleted(ctl, log_in):
    ctl("add_user", "ann", stdin="first secret\r\n")
    assert ctl.failure(70, "add_user", "ann", "other") == 'User "ann" already exists'
    ctl("set_permissions", "ann", "^a", "", ".*")
    ctl("set_user_tags", "ann", "monitoring", "mine")
    log_in("ann", "first secret").close()
    ctl("change_password", "ann", "--", "-second")
    assert ["ann", "[monitoring, mine]"] in ctl.rows("list_users")
    assert ctl.rows("authenticate_user", "ann", "--", "-second") == [["Success"]]
    assert "invalid credentials" in ctl.failure(65, "authenticate_user", "ann", "first secret")
    assert "not provided" in ctl.failure(65, "change_password", "ann")
    ctl("clear_password", "ann")
    with pytest.raises(ProbableAuthenticationError):
        log_in("ann", "-second")
    ctl("delete_user", "ann")
    assert ctl.failure(67, "change_password", "ann", "third") == 'User "ann" does not exist'


def test_vhosts_and_permissions(ctl):
    vhost = ["-p", "a/b"]
    ctl("add_vhost", "a/b", "--description", "The shop", "--tags", "old")
    ctl("add_vhost", "a/b")
    ctl("set_vhost_tags", "a/b", "x", "y")
    assert ["a/b", "The shop", "x,y"] in ctl.rows("list_vhosts", "name", "description", "tags")
    ctl(*vhost, "set_permissions", "guest", r"^a\.", "", ".*")
    assert ctl.rows("list_permissions", *vhost) == [["guest", r"^a\.", "", ".*"]]
    assert ["a/b", r"^a\.", "", ".*"] in ctl.rows("list_user_permissions", "guest")
    for exchange in ("one", "two"):
        ctl("set_topic_permissions", *vhost, "guest", exchange, "w", "r")
    ctl("clear_topic_permissions", *vhost, "guest", "one")
    assert ctl.rows("list_topic_permissions", *vhost) == [["guest", "two", "w", "r"]]
    assert ctl.rows("list_user_topic_permissions", "guest") == [["a/b", "two", "w", "r"]]
    for _ in range(2):
        ctl("clear_permissions", *vhost, "guest")
    assert "nobody" in ctl.failure(67, "clear_permissions", *vhost, "nobody")
    ctl("delete_vhost", "a/b")
    assert ctl.failure(65, "delete_vhost", "a/b") == "Virtual host 'a/b' does not exist"
    assert "a/b" in ctl.failure(69, "set_permissions", *vhost, "guest", "", "", "")


def test_limits_are_set_listed_and_cleared(ctl):
    ctl("set_user_limits", "guest", '{"max-connections": 50, "max-channels": 60}')
    ctl("clear_user_limits", "guest", "max-channels")
    assert ctl.rows("list_user_limits", "--global") == [["guest", '{"max-connections":50}']]
    ctl("clear_user_limits", "guest", "all")
    assert ctl.rows("list_user_limits", "--user", "guest") == [["{}"]]
    ctl("set_vhost_limits", '{"max-connections": 50}')
    ctl("set_vhost_limits", '{"max-queues": 70}')
    assert "whole numbers" in ctl.failure(69, "set_vhost_limits", '{"max-queues": "1"}')
    assert ctl.rows("list_vhost_limits") == [['{"max-queues":70}']]
    ctl("clear_vhost_limits")
    assert ctl.rows("list_vhost_limits") == []


def test_a_hashed_password_and_global_permissions_let_a_user_in(ctl, log_in):
    ctl("add_vhost", "elsewhere")
    ctl("add_user", "hashed", ctl("hash_password", "hush").strip(), "--pre-hashed-password")
    ctl("set_permissions_globally", "hashed", ".*", ".*", ".*")
    ctl("reset_node_auth_attempt_metrics")
    for vhost in ("/", "elsewhere"):
        assert log_in("hashed", "hush", vhost).is_open
    attempts = ctl.rows("list_node_auth_attempt_stats", "--by-source")
    assert attempts == [["127.0.0.1", "hashed", "amqp091", "2", "0", "2"]]
    ctl("delete_user", "hashed")
    ctl("delete_vhost", "elsewhere")
