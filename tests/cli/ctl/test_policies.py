"""leveretctl's verbs for policies and parameters."""

import pytest

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize("kind", ["", "operator_"])
def test_policies(ctl, kind):
    words = [f"set_{kind}policy", "cap", "^a"]
    ctl(*words, '{"max-length": 5}', "--priority", "-1", "--apply-to", "queues")
    row = ["/", "cap", "^a", "queues", '{"max-length":5}', "-1"]
    assert ctl.rows(f"list_{kind}policies") == [row]
    assert "nonsense" in ctl.failure(69, *words, '{"nonsense": 5}')
    ctl(f"clear_{kind}policy", "cap")
    assert ctl.failure(69, f"clear_{kind}policy", "cap") == "Parameter does not exist"


def test_parameters(ctl):
    ctl("set_parameter", "vhost-limits", "limits", '{"max-queues": 70}')
    assert ctl.rows("list_parameters") == [["vhost-limits", "limits", '{"max-queues":70}']]
    ctl("clear_parameter", "vhost-limits", "limits")
    ctl("set_cluster_name", "blue")
    ctl("set_global_parameter", "sizes", "[1, 2]")
    parameters = dict(ctl.rows("list_global_parameters"))
    assert (parameters["cluster_name"], parameters["sizes"]) == ('"blue"', "[1,2]")
    ctl("clear_global_parameter", "sizes")
    assert "not valid JSON" in ctl.failure(69, "set_global_parameter", "sizes", "[")


def test_setting_a_parameter_prints_no_password(ctl):
    printed = ctl("set_parameter", "federation-upstream", "up", '{"uri": "amqp://ann:hush@old"}')
    assert '"amqp://ann:********@old"}" in vhost' in printed
    ctl("clear_parameter", "federation-upstream", "up")


def test_matching_policies_are_listed_by_priority(ctl, connect):
    connect().channel().queue_declare("match-me", exclusive=True)
    for name, priority, kind in (("low", "1", "all"), ("high", "2", "classic_queues")):
        ctl(
            "set_policy",
            name,
            "^match",
            '{"max-length": 5}',
            "--priority",
            priority,
            "--apply-to",
            kind,
        )
    assert [row[1] for row in ctl.rows("list_policies_that_match", "match-me")] == ["high", "low"]
    rows = ctl.rows("list_policies_that_match", "--object-type", "exchange", "match")
    assert [row[1] for row in rows] == ["low"]
    for name in ("low", "high"):
        ctl("clear_policy", name)


def test_mirroring_is_found_and_removed(ctl):
    ctl("set_policy", "only", "^none", '{"ha-mode": "all", "ha-sync-mode": "automatic"}')
    ctl("set_operator_policy", "also", "^none", '{"ha-mode": "all", "max-length": 5}')
    assert [row[1] for row in ctl.rows("list_policies_with_classic_queue_mirroring")] == ["only"]
    assert "only, also" in ctl.failure(69, "check_if_cluster_has_classic_queue_mirroring_policy")
    assert "classic_queue_mirroring" in ctl.failure(69, "check_if_any_deprecated_features_are_used")
    ctl("remove_classic_queue_mirroring_from_policies")
    assert ["classic_queue_mirroring"] not in ctl.rows("list_deprecated_features", "--used", "name")
    assert ctl.rows("list_policies") == []
    assert ctl.rows("list_operator_policies")[0][4] == '{"max-length":5}'
    ctl("clear_operator_policy", "also")
