"""Changes of definitions on a single node, made straight on the broker's core."""

import pytest

from leveret.broker.access.passwords import SHA256
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.errors import RefusalError
from leveret.broker.records import PermissionRecord, PolicyRecord, UserRecord
from leveret.broker.session.client import Client


@pytest.mark.parametrize(
    ("record", "missing"),
    [
        (PermissionRecord(0, "nobody", "/", "", "", ""), "user 'nobody'"),
        (PermissionRecord(0, "guest", "nowhere", "", "", ""), "vhost 'nowhere'"),
        (PolicyRecord(0, "nowhere", "p", False, "", "all", 0, {"expires": 1}), "vhost 'nowhere'"),
    ],
)
def test_a_definition_whose_user_or_vhost_is_missing_is_not_stored(node, record, missing):
    with pytest.raises(RefusalError, match=f"no {missing}"):
        node.broker.put_definition(record)
    node.restart()
    assert node.broker.admin_records.current(record) is None


def test_deleting_a_user_twice_takes_its_permissions_once(node):
    user = UserRecord(0, "ann", "", SHA256)
    node.broker.put_definition(user)
    node.broker.put_definition(PermissionRecord(0, "ann", "/", "", "", ""))
    deletions = [node.broker.delete_definition(user) for _ in range(2)]
    node.host.settle()
    assert [deletion.result() for deletion in deletions] == [None, None]
    node.restart()
    assert [record.user for record in node.broker.users.permissions_in("/")] == ["guest"]


def test_a_closed_connection_gets_no_exclusive_queue(node):
    vhost = node.broker.vhosts["/"]
    client = Client(vhost, node.broker.users.local_operator)
    client.close()
    declared = vhost.get_or_create_queue(
        QueueDeclaration("q", durable=False, exclusive_owner=client)
    )
    assert isinstance(declared.error, RefusalError)
    assert not vhost.queues
