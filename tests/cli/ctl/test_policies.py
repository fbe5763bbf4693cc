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
