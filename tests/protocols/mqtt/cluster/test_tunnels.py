"""A tunnel is opened with only the fields that a node of release 0.1 accepts."""

import pytest

from leveret.broker.endpoint import Endpoint, TlsInfo
from leveret.protocols.mqtt.cluster.tunnels import endpoint_fields

pytestmark = pytest.mark.leveret_only


def test_a_tunnel_names_no_field_that_the_earlier_release_lacks():
    tls = TlsInfo("TLSv1.3", "cipher", "subject", "issuer", "validity", "01", "broker.example")
    endpoint = Endpoint("peer", 1, "own", 2, False, tls, "alice", protocol="mqtt")

    assert endpoint_fields(endpoint) == {
        "peer_host": "peer",
        "peer_port": 1,
        "host": "own",
        "port": 2,
        "is_loopback": False,
        "certificate_name": "alice",
        "protocol": "mqtt",
        "tls": {
            "version": "TLSv1.3",
            "cipher": "cipher",
            "subject": "subject",
            "issuer": "issuer",
            "validity": "validity",
        },
    }
