import pytest

from tests.cluster.harness import Cluster

pytestmark = pytest.mark.leveret_only


def test_empty_nodes_start_at_once_and_a_clean_stop_ends_the_lease(tmp_path):
    with Cluster(tmp_path) as cluster:
        assert cluster.live() == ["n1", "n2", "n3"]
        for node in cluster.nodes:
            node.wait_for_log("is up", 2)
        cluster.nodes[0].stop()
        assert cluster.live() == ["n2", "n3"]
        cluster.nodes[1].kill()
        cluster.nodes[1].start()
        assert cluster.live() == ["n2", "n3"]
