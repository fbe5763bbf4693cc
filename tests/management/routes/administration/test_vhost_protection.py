"""A virtual host that is protected from deletion."""

import msgspec

from leveret.management.views.definitions import Vhost
from tests.cli.commands import Ctl
from tests.management.client import Api
from tests.support.process import BrokerProcess

REASON = "Refusing to delete virtual host '{}' because it is protected from deletion"


def test_the_routes_protect_and_other_changes_keep_it(api, vhost, new_user):
    path = f"vhosts/{vhost}/deletion/protection"
    assert api.status("POST", path) == 204
    api.put(f"vhosts/{vhost}", description="changed")
    api.put(f"vhost-limits/{vhost}/max-queues", value=5)
    api.post("definitions", vhosts=[{"name": vhost}])
    assert new_user("policymaker", vhost).status("DELETE", path) == 401
    answer = api.send("DELETE", f"vhosts/{vhost}")
    assert answer.status == 412
    as_in_rabbitmq = {"error": "precondition_failed", "reason": REASON.format(vhost)}
    assert answer.json == as_in_rabbitmq | {"code": "protected", "parameters": {}}
    shown = api.get(f"vhosts/{vhost}")
    assert shown["protected_from_deletion"] is shown["metadata"]["protected_from_deletion"] is True
    api.delete(path)
    api.delete(f"vhosts/{vhost}")
    assert api.status("POST", path) == api.status("DELETE", path) == 404


def test_the_figures_of_a_node_that_runs_release_0_1_can_be_read(api, vhost):
    """Its answer lacks the fields that were added later. Listing vhosts once failed on that."""
    answer = api.get(f"vhosts/{vhost}")
    del answer["protected_from_deletion"], answer["queues_unknown"]
    assert msgspec.convert(answer, Vhost).name == vhost


def test_it_is_imported_and_exported_and_lasts(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        entry = {"name": "v", "metadata": {"protected_from_deletion": True}}
        Api.of(broker).post("definitions", vhosts=[entry])
        broker.kill()
        api = Api.of(broker.start())
        assert api.status("DELETE", "vhosts/v") == 412
        export = api.get("definitions")
        api.delete("vhosts/v/deletion/protection")
        api.delete("vhosts/v")
        api.post("definitions", **export)
        assert api.status("DELETE", "vhosts/v") == 412


def test_leveretctl_sets_and_lifts_protection(managed, vhost):
    ctl = Ctl("--data-dir", managed.data_dir)
    ctl("enable_vhost_deletion_protection", vhost)
    assert ctl.failure(65, "delete_vhost", vhost).startswith(REASON.format(vhost))
    ctl("update_vhost_metadata", vhost, "--protected-from-deletion=false", "--description=d")
    columns = "name", "protected_from_deletion", "description"
    assert [vhost, "false", "d"] in ctl.rows("list_vhosts", *columns)
    ctl("update_vhost_metadata", vhost, "--protected-from-deletion=true")
    assert [vhost, "true", "d"] in ctl.rows("list_vhosts", *columns)
    ctl("disable_vhost_deletion_protection", vhost)
    ctl("delete_vhost", vhost)
