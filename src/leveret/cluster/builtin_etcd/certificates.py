"""Makes the certificates for etcd's mutual TLS from the cluster's secret.

Every node derives the same certificate authority, and signs a new key of its own at each start. So
the nodes trust exactly those who have the secret, and there is nothing to distribute or renew.
"""

import ipaddress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from leveret.cluster.links.handshake import ClusterKeys
from leveret.cluster.options import TlsFiles

_AUTHORITY = x509.Name.from_rfc4514_string("O=Leveret etcd authority")
_NODE = x509.Name.from_rfc4514_string("O=Leveret node")
_SEED_BYTES = 31  # So that the number is below the order of the curve.


def write_certificates(files: TlsFiles, secret: str, key_prefix: str, hosts: list[str]) -> None:
    """Write the authority's certificate, and a key and a certificate that is valid for `hosts`."""
    seed = ClusterKeys.derive(secret, f"etcd authority of {key_prefix}").link[:_SEED_BYTES]
    authority_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
    node_key = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=False,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = (
        _builder(_AUTHORITY, authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    # etcd's JSON gateway connects to its own server with this certificate, as a client.
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    node = (
        _builder(_NODE, node_key, authority_key)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
    )
    contents = {
        files.ca: authority.sign(authority_key, SHA256()).public_bytes(Encoding.PEM),
        files.certificate: node.sign(authority_key, SHA256()).public_bytes(Encoding.PEM),
        files.key: node_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    }
    for name, text in contents.items():
        Path(name).touch(mode=0o600)
        Path(name).write_bytes(text)


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    """Begin a certificate that is valid whatever the clocks say."""
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(_AUTHORITY)
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .serial_number(x509.random_serial_number())
        .public_key(key.public_key())
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer_id, critical=False)
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
