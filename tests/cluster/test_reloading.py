"""A reload renews a node's credentials for links and etcd, and `-n` reaches another node."""

import json
import ssl
from pathlib import Path

import pytest
import trustme

from tests.cli.commands import Ctl
from tests.cluster.etcd import EtcdProcess
from tests.cluster.harness import SECRET, NodeProcess
from tests.management.client import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def issue(folder, name):
    """Return the paths of a new authority, and of a certificate from it."""
    authority, ca, certificate = trustme.CA(), folder / f"{name}-ca.pem", folder / f"{name}.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    return str(ca), str(certificate)


def test_a_node_goes_on_with_new_certificates_and_a_new_password(tmp_path):
    (etcd_ca, server), old, new = (issue(tmp_path, name) for name in ("etcd", "old", "new"))
    config = tmp_path / "leveret.toml"

    def configure(ca, certificate, **more):
        settings = {"cluster_tls_ca": ca, "cluster_tls_certificate": certificate}
        settings |= {"etcd_tls_ca": etcd_ca, "etcd_tls_certificate": certificate} | more
        config.write_text("\n".join(f"{key} = {json.dumps(v)}" for key, v in settings.items()))

    def trusting(ca):
        files = [f"--cert-file={server}", f"--key-file={server}", f"--trusted-ca-file={ca}"]
        return [*files, "--client-cert-auth", "--bcrypt-cost=4"]

    def node(name):
        shared = {"etcd": etcd.url, "cluster_secret": SECRET, "config": config}
        return NodeProcess(tmp_path, name, **shared)

    configure(*old)
    context = ssl.create_default_context(cafile=etcd_ca)
    context.load_cert_chain(old[1])
    # etcd's gateway is a client of its own server, so that authority must stay trusted.
    trusted = tmp_path / "trusted.pem"
    own_pem, old_pem, new_pem = (Path(ca).read_text() for ca in (etcd_ca, old[0], new[0]))
    trusted.write_text(own_pem + old_pem)
    with EtcdProcess(tmp_path, arguments=trusting(trusted), tls=context) as etcd, node("n1") as n1:
        api = Api(n1.http_url)
        for key in ("cluster_tls_key", "etcd_tls_key"):
            configure(*new, **{key: old[1]})
            status, reason = api.send("POST", "nodes/n1/reload").refusal
            assert (status, "a key must match" in reason) == (400, True)

        configure(*new, etcd_user="root", etcd_password="hunter2")
        etcd.ask("auth/user/add", name="root", password="hunter2")
        etcd.ask("auth/role/add", name="root")
        etcd.ask("auth/user/grant", user="root", role="root")
        changed = api.post("nodes/n1/reload")["changed"]
        assert {"name": "etcd_password", "old": "", "new": ""} in changed
        etcd.stop()
        trusted.write_text(own_pem + new_pem)
        context.load_cert_chain(new[1])
        etcd.start()
        etcd.ask("auth/enable")
        wait_until(lambda: api.status("PUT", "vhosts/after", {}) < 300)

        with node("n2"):
            ctl = Ctl("--data-dir", n1.data_dir)
            ctl("-n", "n2", "set_vm_memory_high_watermark", "0")
            assert [each["mem_alarm"] for each in api.get("nodes")] == [False, True]
            assert "memory_alarm_bytes" in ctl("-n", "n2", "reload")
            assert "one of the nodes n1, n2" in ctl.failure(69, "-n", "n3", "reload")
        assert "hunter2" not in n1.log()
